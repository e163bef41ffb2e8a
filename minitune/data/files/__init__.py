"""Bytes -> rows: finding data files, and reading JSON, CSV, Parquet and text.

sources.py     a setting -> files, here or on the hub. splits.py picks those of one subset and split.
in_memory.py   rows in memory -> a file
readers.py     a file -> records (record.py), with json_files.py, csv_files.py or parquet_files.py
text_files.py  opens a text file, in the encoding that encoding.py finds
"""
