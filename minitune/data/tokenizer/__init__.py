"""Text <-> token ids.

tokenizer.py            a vocabulary, with its special tokens, BOS and EOS
vocabulary.py           tokenizer.json or SentencePiece's tokenizer.model
vocabulary_formats.py   older formats -> tokenizer.json
files.py                what the other files say: special tokens and chat templates
saving.py               writes them so that transformers and llama.cpp give the ids that training saw
"""
