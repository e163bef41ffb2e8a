"""A record -> what it says. reader.py does it, for every objective and command, and the rest are its parts.

shapes.py        where a row's prompt and answers are
cells.py         a row's cells by name, and what one may hold (cell_values.py)
joining.py       a prompt and its answers -> a chat in which nothing stands twice
mapping.py       `data.prompt` and the like: what is a placeholder (braces.py), and cells inside JSON (json_cells.py)
spellings.py     the tables of what other tools call things. fields.py refuses a key that is in none.
turns.py         turns as people write them -> messages, with assistant_turns.py, parts.py and tools.py
numbers.py       a row's weight and label, and the numbers that an objective asks for
token_rows.py    rows that are tokens already
"""
