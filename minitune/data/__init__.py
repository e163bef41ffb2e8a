"""From files to packed batches.

sources.py      a setting -> files, here or on the hub
readers.py      a file -> records, with text_files.py, json_files.py and tables.py
rows.py         a record -> a chat or a text, with messages.py
template.py     a chat -> its text, and where the answers are
examples.py     text -> tokens, and which of them are supervised, with tokenizer.py
prepare.py      all of the above, as a stream, into the token cache (cache.py)
dataset.py      the cache -> what the loop trains on, and a report (report.py)
packing.py      examples -> a flat batch
"""
