"""Start-up checks. A kernel that fails its check falls back to PyTorch, with a warning.

choose.py           the number type and the backend of a run
fast_paths.py       which fast paths the hardware should be able to run
selftest.py         each fast path against its PyTorch fallback, on this device
selftest_cases.py   what each is tried on
edits.py            whether an edit to a reference makes the trained model another
patches.py          what a fork has assigned from outside the package
"""
