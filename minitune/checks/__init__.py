"""Start-up checks. The plain code is the truth, and a faster path that disagrees with it is switched off.

edits.py            the fused forms against the plain code, which someone may have changed
selftest.py         the kernels against their twins, on this device
selftest_cases.py   what each is tried on
experts.py          both checks, for grouped experts
choose.py           all of those, and the backend that is left
patches.py          what a fork has replaced from outside the package
validate.py         messages for a fork's objective or optimizer that is not of the right form
"""
