"""Rows -> conversations -> tokens.

rows/         a row's cells -> a chat (messages.py) or a text
templates/    a chat -> its text, and where the answers are in it
tokens/       the tokenizer
encoder.py    that text -> tokens, and which are supervised
prompts.py    for generating: a typed prompt (typed_columns.py), or a row's -> tokens
"""
