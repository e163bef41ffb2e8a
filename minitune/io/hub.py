"""A model's files, from a folder or from the Hugging Face hub. Each is fetched only when it is asked for."""

import errno
from pathlib import Path

from minitune.errors import UserError, first_line, notice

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
        self.folder = self._download(config).parent
        self.revision = self.folder.name
        self.listing = self._list()
        if self.listing is None:
            notice(f"The hub is out of reach, so {self.name} is read from the cache, at commit {self.revision[:7]}.")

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
            problem = explain(error, self.name)
            if problem:
                raise self._error(problem) from None
            listing = self.listing or self._list()
            if listing is not None and filename not in listing:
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
