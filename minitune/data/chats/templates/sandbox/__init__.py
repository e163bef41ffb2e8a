"""Runs chat templates, which come with downloaded models.

Jinja's own sandbox keeps a template from Python's internals, but not from looping for ever or filling the memory.

program.py     compiles a template, and runs it
budget.py      the limits on one rendering
hooks.py       charges each step to that budget
estimates.py   what the few operations that can explode will cost, before they run
"""
