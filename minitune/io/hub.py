"""A model's files, from a folder or from the Hugging Face hub. Each is fetched only when it is asked for."""

import errno
from collections.abc import Iterable
from pathlib import Path

from minitune.errors import UserError, first_line, notice

WHOLE_MODEL = "Name a whole model in Hugging Face's format."
GGUF = "is in GGUF, a format for serving that cannot be trained. Name the model that it was converted from."


class ModelFiles:
    def __init__(
        self, name: str, revision: str | None = None, key: str = "model.name", config: str = "config.json"
    ) -> None:
        """`key` is the setting that named it, and `config` the file that it must have."""
        self.name, self.revision, self.key = name, revision, key
        self.folder = Path(name).expanduser()
        self.on_hub = not self.folder.is_dir()
        self.listing: set[str] | None = None  # the hub's files, or None if only `folder` can be read
        if name.lower().endswith(".gguf"):
            raise self._error(GGUF)
        if self.on_hub and (self.folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise self._error(f"is not a folder. Name the folder that holds {config}, or a hub id such as owner/name.")
        if not self.on_hub and revision is not None:
            raise UserError(f"model.revision is for hub models, and {name} is a folder. Remove model.revision.")
        if self.on_hub:
            # The cache names a snapshot after its commit. From here on, every file comes from that one.
            self.folder = self._download(config).parent
            self.revision = self.folder.name
            self.listing = self._list()
            if self.listing is None:
                notice(f"The hub is out of reach, so {name} is read from the cache, at commit {self.revision[:7]}.")
        self.config = self.get(config)

    def get(self, filename: str) -> Path:
        if (path := self.find(filename)) is None:
            raise self.lacks(filename)
        return path

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        path = self.folder / filename
        if path.exists():
            return path
        return self._download(filename) if self.listing and filename in self.listing else None

    def lacks(self, what: str) -> UserError:
        if self.on_hub and self.listing is None:
            return self._error(f"has no {what} in the cache. Run once with the hub in reach.")
        return self._lacks(what, self.listing or (path.name for path in self.folder.iterdir()))

    def _lacks(self, what: str, present: Iterable[str]) -> UserError:
        present = set(present)
        if any(name.lower().endswith(".gguf") for name in present):
            return self._error(GGUF)
        if self.key == "model.name" and "adapter_config.json" in present:
            return self._error("is an adapter. Put it in model.adapter, and its base model in model.name.")
        return self._error(f"has no {what}. {WHOLE_MODEL if self.key == 'model.name' else 'Name a PEFT adapter.'}")

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.key}: {self.name} {problem}")

    def _list(self) -> set[str] | None:
        from huggingface_hub import HfApi

        try:
            files = HfApi().model_info(self.name, revision=self.revision, timeout=20).siblings
        except Exception:  # offline mode, or any of the HTTP client's errors
            return None
        return {file.rfilename for file in files or []}

    def _download(self, filename: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RevisionNotFoundError:
            raise self._error(f"has no revision {self.revision}. Check model.revision.") from None
        except Exception as error:  # from the disk, the HTTP client or the hub's download library
            if problem := explain(error, self.name):
                raise self._error(problem) from None
            if (listing := self.listing or self._list()) is not None and filename not in listing:
                raise self._lacks(filename, listing) from None
            raise self._error(
                f"is not a folder, and its {filename} is not in the cache and could not be fetched "
                f"({first_line(error.__cause__ or error)}). Check the name and the connection."
            ) from None


def explain(error: Exception, page: str) -> str | None:
    """The usual reasons why a model or a data set cannot be fetched, as the end of a sentence about it."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "is neither a folder nor on the hub. Check the spelling; if it is private, run `hf auth login`."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return "does not fit on the disk. Free some space, or set HF_HOME to another disk."
    return None
