"""A run -> one GGUF file, which is what llama.cpp and Ollama load. Start at export.py.

architectures/    our weights and sizes -> llama.cpp's, a short table for each family
vocabulary.py     the tokenizer, and splitters.py for where a byte-level one cuts words
chat.py           the chat template, and modelfile.py for Ollama's form of it
adapter.py        a LoRA by itself
writer.py         the file, a tensor at a time
check.py          llama.cpp's ids and probabilities beside ours
"""
