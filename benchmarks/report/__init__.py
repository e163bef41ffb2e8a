"""The stages of gpu_report.py, and the file that it writes. None of this imports torch."""
