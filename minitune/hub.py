"""A model's files, from a folder or from the Hugging Face hub. Each is fetched only when it is asked for."""

import errno
from pathlib import Path

from minitune.errors import UserError, first_line, notice


class ModelFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = Path(name).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.on_hub and (self.folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise UserError(
                f"model.name: {name} is not a folder. Name the folder that holds config.json, "
                "or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if not self.on_hub and revision is not None:
            raise UserError(f"model.revision is for hub models, and {name} is a folder. Remove model.revision.")
        self.listing: set[str] | None = None  # the hub's files, or None if only `folder` can be read
        if self.on_hub:
            # The cache names a snapshot after its commit. From here on, every file comes from that one.
            self.folder = self._download("config.json").parent
            self.revision = self.folder.name
            self.listing = self._list()
        self.config = self.get("config.json")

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
            return UserError(f"model.name: the cache has no {what} of {self.name}. Run once with the hub in reach.")
        return UserError(f"model.name: {self.name} has no {what}. Name a whole model in Hugging Face's format.")

    def _list(self) -> set[str] | None:
        from huggingface_hub import model_info

        try:
            return {file.rfilename for file in model_info(self.name, revision=self.revision, timeout=20).siblings or []}
        except Exception as error:  # offline mode, or any of the HTTP client's errors
            notice(f"The hub is out of reach ({first_line(error)[:80]}), so {self.name} is read from the cache.")
            return None

    def _download(self, filename: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            problem = f"has no {filename}. Name a whole model in Hugging Face's format."
        except errors.GatedRepoError:
            problem = (
                f"is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision}. Check model.revision."
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                "is neither a folder nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login`."
            )
        except (OSError, errors.HfHubHTTPError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                problem = f"does not fit on the disk ({filename}). Free some space, or set HF_HOME to another disk."
            else:
                problem = (
                    f"is not a folder, and its {filename} is not in the cache and could not be fetched "
                    f"({first_line(error.__cause__ or error)}). Check the name and the connection."
                )
        raise UserError(f"model.name: {self.name} {problem}")
