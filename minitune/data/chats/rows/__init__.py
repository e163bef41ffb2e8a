"""A row's cells -> a chat or a text.

reader.py        by the config's mapping, or else by the row's shape (shapes.py). prompt_rows.py stops at the answer.
preferences.py   rows that are a pair of answers, or one answer and its label (labels.py)
cells.py         a row's cells by name, and what one may hold (cell_values.py)
mapping.py       `data.prompt` and the like: what is a placeholder (braces.py), and cells inside JSON (json_cells.py)
spellings.py     the tables of what other tools call things. fields.py refuses a key that is in none.
turns.py         turns as people write them -> messages, with assistant_turns.py, parts.py and tools.py
turn_markers.py  refuses a prompt that has been through the template already
token_rows.py    rows that are tokens already
legacy_rows.py   for runs that were stored before format 3
"""
