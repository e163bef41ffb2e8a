"""Images in the data. A run on text uses none of this.

rows.py          where a row has them -> a mark for each, in its chat's text
files.py         a path, bytes or a Pillow object -> a checked file -> RGB
processors.py    each family's sizes: the tokens that an image becomes, and its pixels
in_chats.py      those marks -> the template's placeholders -> token ids
table.py         a run's images, and their token ids
stored.py        those ids in the token cache
"""
