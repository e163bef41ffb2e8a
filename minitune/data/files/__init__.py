"""A setting -> files -> records.

sources.py      finds the files, here or on the hub. splits.py picks those of one subset and split, as cards.py says.
readers.py      a file -> records (record.py), by json_files.py and json_tables.py, csv_files.py or arrow_files.py
text_files.py   opens a file: unpacked, and as text
in_memory.py    rows in memory -> records, or a file
"""
