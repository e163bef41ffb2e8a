"""A model's files, from a folder or from the Hugging Face hub. Each is fetched only when it is asked for."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from minitune.errors import UserError, first_line, logger
from minitune.io.atomic import write_json
from minitune.io.files import cache_folder, read_json

T = TypeVar("T")
RETRY_AT = (1, 3, 7)  # seconds after the first try

WHOLE_MODEL = "Name a whole model in Hugging Face's format."
GGUF = "is in GGUF, a format for serving that cannot be trained. Name the model that it was converted from."


class ModelFiles:
    """The files of one model or adapter, by name. Those from the hub all come from one commit."""

    def __init__(
        self, name: str, revision: str | None = None, key: str = "model.name", config: str = "config.json"
    ) -> None:
        """`key` is the setting that named it, and `config` the file that it must have."""
        self.name = name
        self.revision = revision
        self.key = key
        self.folder = Path(name).expanduser()
        self.on_hub = not self.folder.is_dir()
        self.listing: set[str] | None = None  # the hub's files, or None if only `folder` can be read
        self._check_name(config)
        if self.on_hub:
            self._pin_commit(config)
        self.config = self.get(config)

    def get(self, filename: str) -> Path:
        """The path on this machine of a file that the model must have."""
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        path = self.folder / filename
        if path.exists():
            return path
        if self.listing and filename in self.listing:
            return self._download(filename)
        return None

    def lacks(self, what: str) -> UserError:
        """The error to raise for a missing file."""
        if self.on_hub and self.listing is None:
            return self._error(f"has no {what} in the cache. Run once with the hub in reach.")
        present = self.listing or {path.name for path in self.folder.iterdir()}
        return self._lacks(what, present)

    def _check_name(self, config: str) -> None:
        name = self.name
        if name.lower().endswith(".gguf"):
            raise self._error(GGUF)
        looks_like_a_path = name.startswith((".", "/", "~")) or name.count("/") > 1
        if self.on_hub and (self.folder.exists() or looks_like_a_path):
            raise self._error(f"is not a folder. Name the folder that holds {config}, or a hub id such as owner/name.")
        if not self.on_hub and self.revision is not None:
            raise UserError(f"model.revision is for hub models, and {name} is a folder. Remove model.revision.")

    def _pin_commit(self, config: str) -> None:
        """The cache names a snapshot after its commit. From here on, every file comes from that one."""
        from huggingface_hub import HfApi

        try:
            info = retried(lambda: HfApi().model_info(self.name, revision=self.revision, timeout=20))
        except Exception as error:  # offline mode, or any of the HTTP client's errors
            self._pin_cached_commit(config, error)
            return
        self.listing = {file.rfilename for file in info.siblings or []}
        self.folder = self._download(config).parent  # by the branch's name, which the cache then knows offline
        self.revision = info.sha or self.folder.name
        if self.folder.name != self.revision:  # after one failed request, the client silently gives what it has cached
            self.folder = self._download(config).parent
        remember(listing_path("models", self.name, self.revision), {"files": sorted(self.listing)})

    def _pin_cached_commit(self, config: str, error: Exception) -> None:
        """`error` is why the hub gave no listing."""
        from huggingface_hub import try_to_load_from_cache

        if is_busy(error):
            # Only a listing tells a file that the model lacks from one that was never fetched.
            cached = try_to_load_from_cache(self.name, config, revision=self.revision)
            listing = listing_path("models", self.name, Path(str(cached)).parent.name)
            if not isinstance(cached, str) or not listing.exists():
                raise self._error(f"{explain(error, self.name)}") from None
            self.folder = Path(cached).parent
            self.listing = set(read_json(listing)["files"])
        else:
            self.folder = self._download(config).parent
        self.revision = self.folder.name
        logger.warning(f"{why_cached(error)}, so {self.name} is read from the cache, at commit {self.revision[:7]}.")

    def _lacks(self, what: str, present: set[str]) -> UserError:
        """The files that are `present` often show what the user named by mistake."""
        if any(name.lower().endswith(".gguf") for name in present):
            return self._error(GGUF)
        if self.key != "model.name":
            return self._error(f"has no {what}. Name a PEFT adapter.")
        if "adapter_config.json" in present:
            return self._error("is an adapter. Put it in model.adapter, and its base model in model.name.")
        return self._error(f"has no {what}. {WHOLE_MODEL}")

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.key}: {self.name} {problem}")

    def _download(self, filename: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(retried(lambda: hf_hub_download(self.name, filename, revision=self.revision)))
        except errors.RevisionNotFoundError:
            raise self._error(f"has no revision {self.revision}. Check model.revision.") from None
        except Exception as error:  # from the disk, the HTTP client or the hub's download library
            problem = explain(error, self.name)
            if problem:
                raise self._error(problem) from None
            if self.listing is not None and filename not in self.listing:
                raise self._lacks(filename, self.listing) from None
            raise self._error(
                f"is not a folder, and its {filename} is not in the cache and could not be fetched "
                f"({first_line(error.__cause__ or error)}). Check the name and the connection."
            ) from None


def retried(request: Callable[[], T]) -> T:
    """Asks again while the hub is busy. Time that the client spent on retries of its own counts as waiting."""
    start = time.monotonic()
    for moment in RETRY_AT:
        try:
            return request()
        except Exception as error:
            waited = time.monotonic() - start
            if not is_busy(error) or waited > 2 * RETRY_AT[-1]:
                raise
            logger.warning(f"The hub answered {_status(error)}. Trying again.")
            time.sleep(max(0, moment - waited))
    return request()


def is_busy(error: Exception) -> bool:
    """Whether the hub was reached, and answered that it has too many requests or a fault of its own."""
    status = _status(error)
    return status is not None and (status == 429 or status >= 500)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The client wraps it in one that speaks of the connection."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response.status_code
        error = error.__cause__
    return None


def why_cached(error: Exception) -> str:
    status = _status(error)
    return "The hub is out of reach" if status is None else f"The hub answered {status}"


def listing_path(kind: str, name: str, revision: str | None) -> Path:
    """Where a repository's list of files is kept, for when the hub cannot give it. `kind` is models or datasets."""
    suffix = f"@{quote(revision, safe='')}" if revision else ""
    return cache_folder() / kind / f"{name.replace('/', '--')}{suffix}.json"


def remember(path: Path, listing: dict[str, Any]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, listing)


def explain(error: Exception, page: str) -> str | None:
    """The usual reasons why a model or a data set cannot be fetched, as the end of a sentence about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "is neither a folder nor on the hub. Check the spelling; if it is private, run `hf auth login`."
    if _status(error) in (401, 403):
        return (
            f"could not be fetched: the hub answers {_status(error)}. Check that your token (HF_TOKEN, or "
            "`hf auth login`) is valid, and may read gated and private repositories."
        )
    if is_busy(error):
        status = _status(error)
        cause = "too many requests; `hf auth login` raises the limit" if status == 429 else "a fault on its side"
        return f"could not be fetched: the hub keeps answering {status} ({cause}). Try again in a few minutes."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return "does not fit on the disk. Free some space, or set HF_HOME to another disk."
    return None
