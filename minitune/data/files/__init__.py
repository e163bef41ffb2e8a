"""Bytes -> rows: finding data files, and reading JSON, CSV, Parquet and text."""
