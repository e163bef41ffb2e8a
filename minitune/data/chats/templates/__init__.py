"""A chat -> its text, and where the answers are in it.

template.py         the model's template, run in sandbox/
call_format.py      how it writes tool calls, found with samples.py
channel.py          its own place for reasoning, if it has one, found in the same way
tool_turns.py       calls and replies, in the form that a template takes
answers.py          the served prompt and its answer, with reasoning.py
channel_answers.py  the same, under a template with a channel
spans.py            where each answer starts and ends, from marks (marks.py, chat_text.py)
omissions.py        what the template left out
quotes.py           a marker that a message quotes stays text
"""
