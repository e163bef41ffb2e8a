"""From files to packed batches. A training step needs only chat.py and packing.py.

dataset.py      the config -> the train and the eval examples, through the token cache (cache.py, held_out.py)
prepare.py      files -> examples, as a stream. It calls these, in this order:
  files/        a setting -> files -> records
  rows/         a record -> a conversation (messages.py)
  chat.py       a chat -> its text, and the answers in it, by the model's template (templates/)
  encoder.py    that text -> tokens (pieces.py, tokenizer/), and which are supervised
  lengths.py    what becomes of an example that is too long
packing.py      examples -> flat batches. minitune/batch.py says what both are.
questions.py    a row -> the prompts that GRPO samples from and evaluation asks
prompts.py      what a user types (typed_columns.py), or a file of rows -> the prompts of `generate`
notes.py        counts whatever is cut, dropped or guessed, and report.py says it before training
preview.py      `minitune preview`
"""
