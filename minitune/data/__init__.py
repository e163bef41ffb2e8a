"""From files to packed batches. A training step needs only the first of these.

packing.py           examples -> flat batches. minitune/batch.py says what both are.

row_encoder.py       rows in memory -> examples, for `trainer.encode`
dataset.py           the config -> the train and the eval examples, through the token cache (cache.py)
prepare.py           files -> examples, as a stream. It calls these, in this order:
  files/             a setting -> files -> rows
  chats/             a row -> a chat or a text -> tokens
  numeric_columns.py a row -> its weight, and the numbers that the objective asks for

notes.py             counts whatever is cut, dropped or guessed
report.py            says it, with the data's size, before training
preview.py           `minitune preview`
"""
