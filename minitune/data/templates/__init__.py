"""A model's chat template, and what it must be given.

template.py     renders a chat, and knows the tokens that give it its structure
jinja.py        the engine that runs it
reasoning.py    where it takes an answer's reasoning, and the tags that it writes around that
tool_calls.py   the form in which it takes calls and their replies

A template declares nothing about itself, so each of these facts is found by rendering a made-up chat.
"""
