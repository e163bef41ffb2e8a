"""Rows -> conversations -> tokens: mappings, chat templates and tokenizers.

rows.py       a row's cells (cells.py) -> a chat or a text, by the config (mapping.py) or by its shape (shapes.py)
messages.py   turns as people write them -> messages as templates take them
template.py   a chat -> its text
answers.py    where the answers are in that text
encoder.py    the text -> tokens, and which are supervised, with tokenizer.py and vocabulary.py
mapping.py    `data.prompt` and the like: what is a placeholder (braces.py), and cells inside JSON (json_cells.py)
prompts.py    for generating: a typed prompt (typed_columns.py), or a row's (prompt_rows.py) -> tokens
"""
