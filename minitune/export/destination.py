"""Where an export goes. It gets the whole model or none of it, and whatever else a folder holds stays.

A file or a new folder is written beside its place, and renamed. A folder that exists may be a mount point or hold the
user's files, so the model is written in a folder inside it, and then changes places with the old one, file by file.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from minitune.data.tokenizer.files import JSON, MERGES, NAMED_TEMPLATES, OPTIONAL_FILES, SENTENCEPIECE, VOCAB, hash_of
from minitune.errors import RunError, UserError, first_line, logger
from minitune.io.atomic import PARTIAL, discard, flush, remedy
from minitune.io.files import read_json
from minitune.store import prompt_settings
from minitune.weights.image_settings import PROCESSOR_FILES
from minitune.weights.model_config import code_files

CONFIG = "config.json"
CARD = "README.md"
SMALL_FILES = (CONFIG, "generation_config.json", prompt_settings.FILE, JSON, SENTENCEPIECE, VOCAB, MERGES)
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# No export writes these, so they are not ours to delete, and yet some program would load them with the model.
RIVALS = re.compile(r".*\.safetensors|pytorch_model.*\.bin|adapter_config\.json|chat_template\.json|tekken\.json")


class Staged:
    """`--to`, and a folder to write in first. Making one finds out whether that can be done."""

    def __init__(self, path: Path, staging: Path) -> None:
        self.path = path
        self.staging = staging
        self.nearest = next(folder for folder in staging.parents if os.path.lexists(folder))
        with self._refusing_os_errors():
            if not self.nearest.is_dir():
                raise UserError(f"--to: {self.nearest} is not a folder. Choose another folder.")
            tempfile.TemporaryDirectory(PARTIAL, dir=self.nearest).cleanup()

    def check_room(self, size: int) -> None:
        """The old model stays until the new one is whole, so its room does not count."""
        free = shutil.disk_usage(self.nearest).free
        if 0 < free < size:  # buckets that are mounted as folders report 0
            raise UserError(
                f"--to: the weights take {size / 2**20:,.0f} MiB, and the disk of {self.nearest} has "
                f"{free / 2**20:,.0f} MiB free. Free some disk space, or choose another folder."
            )

    @contextmanager
    def _refusing_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"--to: cannot write in {self.nearest} ({error.strerror}). Choose another folder."
            ) from None

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        try:
            with self._staging():
                new = self.staging / "new"
                new.mkdir()
                yield new
        except OSError as error:
            raise RunError(
                f"--to: {self.path} cannot be written ({first_line(error)}). {remedy(error)}, and export again."
            ) from None

    @contextmanager
    def _staging(self) -> Iterator[None]:
        """What is found in the staging folder was left by a killed process, unless its lock is held."""
        self.staging.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.staging / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"--to: another process is exporting to {self.path}. Wait for it to end.") from None
        except (OSError, NotImplementedError):
            logger.warning(f"{self.path} is on a file system with no locks. Do not start a second export to it.")
        try:
            for name in ("new", "old"):
                shutil.rmtree(self.staging / name, ignore_errors=True)
            yield
        finally:
            lock.release()
            discard(self.staging)


class FileDestination(Staged):
    """For a model that is one file."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path, path.with_name(path.name + PARTIAL))
        if path.is_dir():
            raise UserError(f"--to: {path} is a folder, and a GGUF is one file. Choose another name.")
        if os.path.lexists(path) and not overwrite:
            raise UserError(f"--to: {path} exists already. Choose another name, or pass --overwrite to replace it.")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields the path to write, in a folder where any other file is thrown away afterwards."""
        with self._new_folder() as new:
            file = new / "model"
            yield file
            flush(file)
            file.replace(self.path)
            flush(self.path.parent)


class Destination(Staged):
    """For a model that is a folder."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.exists = os.path.lexists(path)
        super().__init__(path, path / f"export{PARTIAL}" if self.exists else path.with_name(path.name + PARTIAL))
        if self.exists:
            with self._refusing_os_errors():
                self._check_contents(overwrite)

    def _check_contents(self, overwrite: bool) -> None:
        # A new disk has lost+found, and a new clone has .git.
        others = {self.staging.name, "lost+found"}
        names = sorted(name for name in os.listdir(self.path) if name not in others and not name.startswith("."))
        if not names:
            return
        has_model = CONFIG in names and any(WEIGHTS.fullmatch(name) for name in names)
        was_killed_while_moving = CONFIG not in names and (self.staging / "new" / CONFIG).exists()
        if not has_model and not was_killed_while_moving:
            raise UserError(f"--to: {self.path} holds other files, and no model to replace. Choose another folder.")

        in_the_way = [self.path / name for name in names if RIVALS.fullmatch(name) and not WEIGHTS.fullmatch(name)]
        in_the_way += [path for path in self._model_files() if path.is_dir() or path.parent.is_symlink()]
        if in_the_way:
            raise UserError(
                f"--to: {in_the_way[0]} is no part of an export, and would be loaded with it. "
                "Choose another folder, or move it away."
            )
        if has_model and not overwrite:
            raise UserError(
                f"--to: {self.path} holds a model already. Choose another folder, or pass --overwrite to replace it."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty folder, whose files are then moved into place."""
        with self._new_folder() as new:
            yield new
            for written in (*new.rglob("*"), new):
                flush(written)
            if self.exists:
                _move_all(self._moves(new, self.staging / "old"))
            else:
                new.rename(self.path)
            flush(self.staging.parent)

    def _model_files(self) -> list[Path]:
        named = {*SMALL_FILES, *OPTIONAL_FILES, *PROCESSOR_FILES}
        with suppress(UserError):
            named |= code_files(read_json(self.path / CONFIG))
        files = [path for path in self.path.iterdir() if path.name in named or WEIGHTS.fullmatch(path.name)]
        return sorted([*files, *self.path.glob(f"{NAMED_TEMPLATES}/*.jinja")])

    def _moves(self, new: Path, old: Path) -> list[tuple[Path, Path]]:
        """config.json leaves first and arrives last, so that no program opens a mixture of two models."""
        leaving = [path.relative_to(self.path) for path in self._model_files()]
        if self._card_is_unedited():
            leaving.append(Path(CARD))
        arriving = []
        for path in sorted(new.rglob("*")):
            name = path.relative_to(new)
            there = self.path / name
            if path.is_dir():
                continue
            if name in leaving or not os.path.lexists(there):
                arriving.append(name)
            elif not there.is_file() or there.read_bytes() != path.read_bytes():
                logger.warning(
                    f"{there} is not as an export wrote it, so it is kept. Check that it still fits the model."
                )

        leaving.sort(key=lambda name: name != Path(CONFIG))
        arriving.sort(key=lambda name: name == Path(CONFIG))
        moves = [(self.path / name, old / name) for name in leaving]
        return moves + [(new / name, self.path / name) for name in arriving]

    def _card_is_unedited(self) -> bool:
        with suppress(UserError, OSError):
            return bool(read_json(self.path / prompt_settings.FILE).get("card") == hash_of(self.path / CARD))
        return False


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """If one fails, or Ctrl-C is pressed, those before it are undone."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                target.rename(source)
        raise
