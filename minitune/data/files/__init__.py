"""Bytes -> rows: finding data files, and reading JSON, CSV, Parquet, Arrow and text.

sources.py      a setting -> files, here or on the hub. splits.py picks those of one subset and split, by what
                cards.py reads in the data set's card, or saved_datasets.py in a folder from `save_to_disk`.
in_memory.py    rows in memory -> a file
readers.py      a file -> records (record.py), with json_files.py and json_tables.py, csv_files.py or arrow_files.py
values.py       NaN, dates and the like -> the values of JSON
text_files.py   opens a text file, in the encoding that encoding.py finds
compression.py  opens a file that may be compressed
"""
