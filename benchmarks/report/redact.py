"""Text made fit to post in public: no secret of the environment, and no path that names the user."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
SHORTEST_SECRET = 6  # a shorter value is a switch, such as "false", and would match ordinary text
PATTERNS = {
    r"\b(hf_|ghp_|github_pat_|sk-)[\w-]{20,}": "<secret>",
    r"(?<=://)[^/\s@]+@": "<secret>@",  # a URL's user and password
    r"/(home|Users)/[^/\s]+": "~",
    r"\x1b\[[\d;]*[A-Za-z]": "",  # colours
}


def redact(text: str, folders: Mapping[Path, str]) -> str:
    """Each of `folders` is replaced by its label."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")

    labels = {Path(os.path.expanduser("~")): "~", Path(sys.prefix): "<python>", **folders}
    labels |= {folder.resolve(): label for folder, label in labels.items()}
    for folder in sorted(labels, key=lambda folder: len(folder.parts), reverse=True):  # the innermost first
        if len(folder.parts) > 1:
            text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", labels[folder], text)

    text = re.sub(rf"\b{re.escape(socket.gethostname())}(?=:\d)", "<host>", text)  # as NCCL's lines begin
    for pattern, replacement in PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    return text
