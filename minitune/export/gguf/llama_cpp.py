"""llama.cpp's programs, if they are on the PATH: llama-quantize, and llama-server to check a file with."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from minitune.errors import RunError, first_line

QUANTIZE = "llama-quantize"
SERVER = "llama-server"
HOW_TO_INSTALL = (
    "Install llama.cpp, as with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, "
    "and put its programs on the PATH"
)
PATIENCE = 1800  # seconds, to load a model or to answer one request
# On the CPU, with an exact cache, and with the weights left in the file, so that they need not fit in memory.
EXACTLY = ("--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-repack")


class ServerError(RunError):
    """llama-server did not start, or did not answer."""


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def quantize(source: Path, target: Path, file_type: str) -> None:
    command = [QUANTIZE, str(source), str(target), file_type.upper()]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode or not target.exists():
        raise RunError(
            f"{QUANTIZE} failed ({_complaint(done.stdout)}). If the disk is full, free some space. "
            "If not, install a newer llama.cpp, or pass --type q8_0, which does not need it."
        )


class Answer(NamedTuple):
    """To a chat."""

    n_prompt_tokens: int
    tokens: list[int]
    likeliest: list[dict[int, float]]  # in each one's place, with their log-probabilities


class Server:
    """A running llama-server. It listens on a socket in a private folder, so no port is opened."""

    def __init__(self, address: Path) -> None:
        self.address = address

    def tokenize(self, text: str, add_bos: bool = False) -> list[int]:
        """`add_bos`: if the file asks for one."""
        return list(self.ask("/tokenize", content=text, add_special=add_bos, parse_special=True)["tokens"])

    def prompt_for(self, messages: list[dict[str, Any]]) -> list[int]:
        return self.tokenize(self.ask("/apply-template", messages=messages)["prompt"], add_bos=True)

    def likeliest(self, tokens: list[int], n: int, stop: int) -> tuple[dict[int, float], bool]:
        """The log-probabilities of the `n` likeliest next tokens, and whether it stops when made to write `stop`."""
        options = {"n_predict": 1, "n_probs": n, "temperature": 0, "logit_bias": [[stop, 1e9]], "cache_prompt": True}
        answer = self.ask("/completion", prompt=tokens, **options)
        return _by_id(answer["completion_probabilities"][0]["top_logprobs"]), answer["stop_type"] == "eos"

    def answer(self, messages: list[dict[str, Any]], n_tokens: int, n: int) -> Answer:
        """Its greedy one, in ASCII, since the server gives no probabilities for a part of a character."""
        options = {"max_tokens": n_tokens, "temperature": 0, "top_logprobs": n, "grammar": "root ::= [ -~]+"}
        answer = self.ask("/v1/chat/completions", messages=messages, logprobs=True, **options)
        written = answer["choices"][0]["logprobs"]["content"]
        likeliest = [_by_id(token["top_logprobs"]) for token in written]
        return Answer(answer["usage"]["prompt_tokens"], [token["id"] for token in written], likeliest)

    def ask(self, route: str, **request: Any) -> Any:
        try:
            with closing(HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(PATIENCE)
                connection.sock.connect(str(self.address))
                connection.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
                answer = json.load(connection.getresponse())
        except (OSError, ValueError, HTTPException) as error:
            raise ServerError(first_line(error)) from None
        if "error" in answer:
            raise ServerError(first_line(Exception(answer["error"].get("message"))))
        return answer


def _by_id(top: list[dict[str, Any]]) -> dict[int, float]:
    """JSON has no NaN, so the server writes null."""
    return {one["id"]: float("nan") if one["logprob"] is None else one["logprob"] for one in top}


@contextmanager
def serving(model: Path, context: int, options: Sequence[str] = ()) -> Iterator[Server]:
    # llama.cpp takes options from the environment too, such as another template, or a key to ask for.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory(prefix="minitune-") as folder:
        server = Server(Path(folder) / "llama.sock")
        log = Path(folder) / "log"
        command = [SERVER, "--model", str(model), "--host", str(server.address), "--ctx-size", str(context)]
        command += ["--parallel", "1", "--jinja", "--no-warmup", "--cache-ram", "0", *EXACTLY, *options]
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            _wait_for(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_for(server: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerError):  # it refuses requests until the model is loaded
            server.tokenize("")
            return
        time.sleep(0.02)
    raise ServerError(_complaint(log.read_text(errors="replace")))


def _complaint(output: str) -> str:
    """The line of a program's long log that says what went wrong."""
    lines = output.strip().splitlines() or ["it said nothing"]
    return next((line for line in lines if re.search("error|failed", line, re.IGNORECASE)), lines[-1]).strip()[:300]
