"""Opening an image as people have it: rotated by a phone, transparent, grey, CMYK or huge."""

import base64
import hashlib
import io
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from minitune.errors import UserError, first_line
from minitune.io.atomic import atomic_write
from minitune.io.files import cache_folder

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow would hand some others to other programs
MOST_BYTES = 2**28
MOST_PIXELS = 2**27  # a small file can claim far more than fits in memory
DATA_URL = "data:"


class Image(NamedTuple):
    """An image that has been read once, and found whole."""

    key: str  # a hash of its file
    path: str
    width: int  # once it is upright
    height: int

    def open(self) -> Any:
        """As a Pillow image, in RGB."""
        data = _read(Path(self.path))
        if key_of(data) != self.key:
            raise UserError(f"{self.path} has changed since this run read its data. Put it back, or start again.")
        return _decode(data, self.path)


def key_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def read_image(origin: Path | bytes) -> Image:
    """Bytes are kept in the cache, so that every image has a file."""
    if isinstance(origin, Path):
        data = _read(origin)
        width, height = _decode(data, str(origin)).size
        return Image(key_of(data), str(origin), width, height)

    width, height = _decode(origin, "its image").size
    key = key_of(origin)
    path = cache_folder() / "images" / key
    if not (path.is_file() and path.read_bytes() == origin):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        own = path.with_name(f"{key}-{os.getpid()}")  # another rank may write it too
        with atomic_write(own) as partial:
            partial.write_bytes(origin)
        own.replace(path)
    return Image(key, str(path), width, height)


def origin_of(value: Any, folder: Path) -> Path | bytes:
    """A cell or a part -> the image's bytes, or its path. A relative one starts at `folder`."""
    if isinstance(value, dict):  # as `datasets` and OpenAI have it
        value = value.get("bytes") or value.get("path") or value.get("url")
    if is_pillow(value):
        value = as_data_url(value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | Path):
        raise UserError(f"its image is {value!r:.40}. Give a path, a data URL, or the file's bytes.")

    text = str(value).strip()
    if text.startswith(DATA_URL):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError:
            raise UserError("its image is a data URL that is not valid base64. Mend it.") from None
    if text.lower().startswith(("http://", "https://")):
        raise UserError(f"its image is at {text:.80}, and no web address is fetched. Download it, and give its path.")
    return (folder / os.path.expanduser(text.removeprefix("file://"))).absolute()


def is_pillow(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)  # by name, to spare its import


def as_data_url(value: Any) -> str:
    """Of a file's bytes, or of a Pillow image, with no loss. Readers go by the bytes, and not by the type."""
    if is_pillow(value):
        file = io.BytesIO()
        _upright_rgb(value).save(file, "PNG", compress_level=1, exif=b"")
        value = file.getvalue()
    return f"{DATA_URL}image/png;base64,{base64.b64encode(value).decode()}"


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UserError(f"there is no image {path}. A relative path starts at the data file's folder.")
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{path} is larger than {MOST_BYTES // 2**20} MiB. Make it smaller.")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(f"the image {path!s:.200} cannot be read ({first_line(error):.100}). Mend its path.") from None


def _decode(data: bytes, name: str) -> Any:
    import PIL.Image

    too_large = UserError(f"{name} has more than {MOST_PIXELS:,} pixels. Make it smaller.")
    try:
        with warnings.catch_warnings(action="ignore"):  # of large images, and of odd metadata
            image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height <= MOST_PIXELS:
                return _upright_rgb(image)
    except PIL.Image.DecompressionBombError:
        pass
    except PIL.UnidentifiedImageError:
        raise UserError(f"{name} is no image, or is none of {', '.join(FORMATS)}. Convert or replace it.") from None
    except Exception as error:  # each format's decoder fails in ways of its own
        raise UserError(f"{name} is damaged or cut off ({first_line(error)}). Replace it.") from None
    raise too_large


def _upright_rgb(image: Any) -> Any:
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
