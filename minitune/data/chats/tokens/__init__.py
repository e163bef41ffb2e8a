"""Text <-> token ids.

tokenizer.py   a vocabulary (vocabulary.py, vocabulary_formats.py), with what its other files say (tokenizer_files.py)
long_texts.py  a very long text, in parts

tokenizer_saving.py writes those files so that transformers and llama.cpp give the ids that training saw.
"""
