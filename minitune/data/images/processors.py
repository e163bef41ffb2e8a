"""Each family's way with an image: the size that it takes, the text that stands for it, and its pixels.

The settings are the checkpoint's own, from the files that transformers' processors read. How many tokens an image
becomes follows from its width and height alone, so tokenising needs no pixel.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from minitune.data.images.files import Image
from minitune.errors import UserError

Size = tuple[int, int]  # height, width
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # Pillow's filters, by the numbers that the files have


class Processor(ABC):
    """`settings` are the image processor's, as they will be saved. `config` is config.json."""

    placeholder: ClassVar[str]  # what the chat template writes for an image
    token: ClassVar[str]  # what stands for each of the image's own tokens
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, settings: dict[str, Any], config: dict[str, Any], most_tokens: int | None) -> None:
        self.settings = self.defaults | {key: value for key, value in settings.items() if value is not None}
        self.config = config
        for key in ("do_resize", "do_rescale"):
            if not self.settings.get(key, True):
                raise UserError(f"model.name: its image processor has {key} off, and minitune needs it on.")
        self.changes = self.limited_to(most_tokens) if most_tokens else {}
        self.settings |= self.changes

    @abstractmethod
    def limited_to(self, most_tokens: int) -> dict[str, Any]:
        """The settings that data.max_image_tokens changes."""

    @abstractmethod
    def tiles(self, image: Image) -> list[Size]:
        """What the tower is given, one at a time. Most families have one."""

    @abstractmethod
    def n_tokens(self, image: Image) -> int: ...

    @abstractmethod
    def text(self, image: Image) -> str:
        """What takes the placeholder's place."""

    def grid(self, image: Image) -> Size | None:
        """Its tokens' rows and columns, if RoPE knows of them."""
        return None

    def is_like(self, other: "Processor") -> bool:
        """Whether it gives a small and a large image the same tokens and pixels."""

        def treatment(one: Processor) -> list[object]:
            samples = [Image("", "", 64, 48), Image("", "", 6000, 8000)]
            colours = [one.settings.get(key) for key in ("image_mean", "image_std")]
            return [colours, *((one.tiles(image), one.text(image)) for image in samples)]

        return treatment(self) == treatment(other)

    def pixels(self, image: Image) -> list[np.ndarray]:
        """For each tile, [3, height, width] in fp32."""
        tiles = []
        for tile in self.cut(image):
            values = np.asarray(tile, dtype=np.float32) * self.settings.get("rescale_factor", 1 / 255)
            if self.settings.get("do_normalize", True):
                values = (values - self.settings["image_mean"]) / self.settings["image_std"]
            tiles.append(values.astype(np.float32).transpose(2, 0, 1))
        return tiles

    def cut(self, image: Image) -> list[Any]:
        """Its tiles, as Pillow images."""
        (size,) = self.tiles(image)
        return [self.resized(image.open(), size)]

    def resized(self, picture: Any, size: Size) -> Any:
        return picture.resize(size[::-1], self.settings["resample"])


def _too_few(most_tokens: int, least: int) -> UserError:
    return UserError(f"data.max_image_tokens is {most_tokens}, and this model needs {least} for an image. Raise it.")


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Idefics3Processor(Processor):
    """SmolVLM's. An image is stretched to whole square tiles, and a thumbnail of it all comes last."""

    placeholder = token = "<image>"
    defaults = HALVES | {"resample": LANCZOS, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
    LONGEST = 4096

    @property
    def side(self) -> int:
        return int(self.settings["max_image_size"]["longest_edge"])

    @property
    def tokens_a_tile(self) -> int:
        return int((self.side // self.config["vision_config"]["patch_size"] // self.config.get("scale_factor", 2)) ** 2)

    def limited_to(self, most_tokens: int) -> dict[str, Any]:
        n_tiles = most_tokens // self.tokens_a_tile
        if n_tiles < 1:
            raise _too_few(most_tokens, self.tokens_a_tile)
        longest = self.side * max(1, math.isqrt(n_tiles - 1))
        return {"size": {"longest_edge": min(longest, self.settings["size"]["longest_edge"])}}

    def tiles(self, image: Image) -> list[Size]:
        rows, columns = self._tile_grid(image)
        return [(self.side, self.side)] * (1 if rows * columns == 1 else rows * columns + 1)

    def n_tokens(self, image: Image) -> int:
        return len(self.tiles(image)) * self.tokens_a_tile

    def text(self, image: Image) -> str:
        fence = "<fake_token_around_image>"
        tokens = self.token * self.tokens_a_tile
        rows, columns = self._tile_grid(image)
        thumbnail = f"{fence}<global-img>{tokens}{fence}"
        if rows * columns == 1:
            return thumbnail
        lines = ["".join(f"{fence}<row_{i + 1}_col_{j + 1}>{tokens}" for j in range(columns)) for i in range(rows)]
        return "\n".join([*lines, "", thumbnail])

    def cut(self, image: Image) -> list[Any]:
        side = self.side
        rows, columns = self._tile_grid(image)
        picture = self.resized(self.resized(image.open(), self._scaled(image)), (rows * side, columns * side))
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [picture.crop((x, y, x + side, y + side)) for x, y in corners]
        return tiles if len(tiles) == 1 else [*tiles, self.resized(picture, (side, side))]

    def _scaled(self, image: Image) -> Size:
        """With its longer side at the setting, and the other even."""
        height, width = _with_longer_side((image.height, image.width), self.settings["size"]["longest_edge"])
        if image.width >= image.height:
            height += height % 2
        else:
            width += width % 2
        size = max(height, 1), max(width, 1)
        return size if max(size) <= self.LONGEST else _with_longer_side(size, self.LONGEST)

    def _tile_grid(self, image: Image) -> Size:
        if not self.settings.get("do_image_splitting", True):
            return 1, 1
        scaled = self._scaled(image)
        height, width = _with_longer_side(scaled, math.ceil(max(scaled) / self.side) * self.side)
        return math.ceil(height / self.side), math.ceil(width / self.side)


def _with_longer_side(size: Size, length: int) -> Size:
    height, width = size
    aspect = width / height
    return (int(length / aspect), length) if width >= height else (length, int(length * aspect))


class QwenProcessor(Processor):
    """An image keeps its own size, within bounds on its area, in whole cells of 32 x 32 pixels. Each is a token."""

    placeholder = token = "<|image_pad|>"
    defaults = HALVES | {"resample": BICUBIC, "patch_size": 16, "merge_size": 2}

    @property
    def cell(self) -> int:
        return int(self.settings["patch_size"] * self.settings["merge_size"])

    @property
    def areas(self) -> tuple[int, int]:
        """The least and the most. The older keys win."""
        size = self.settings.get("size", {})
        least = self.settings.get("min_pixels") or size["shortest_edge"]
        return least, self.settings.get("max_pixels") or size["longest_edge"]

    def limited_to(self, most_tokens: int) -> dict[str, Any]:
        least, most = (min(area, most_tokens * self.cell**2) for area in self.areas)
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}

    def grid(self, image: Image) -> Size:
        least, most = self.areas
        sides = image.height, image.width
        rows, columns = (round(side / self.cell) for side in sides)
        if rows * columns * self.cell**2 > most:
            shrink = math.sqrt(math.prod(sides) / most)
            rows, columns = (max(1, math.floor(side / shrink / self.cell)) for side in sides)
        elif rows * columns * self.cell**2 < least:
            grow = math.sqrt(least / math.prod(sides))
            rows, columns = (math.ceil(side * grow / self.cell) for side in sides)
        return rows, columns

    def tiles(self, image: Image) -> list[Size]:
        rows, columns = self.grid(image)
        return [(rows * self.cell, columns * self.cell)]

    def n_tokens(self, image: Image) -> int:
        return math.prod(self.grid(image))

    def text(self, image: Image) -> str:
        return self.token * self.n_tokens(image)


class Gemma3Processor(Processor):
    """Every image is squeezed into one square, and has the same number of tokens."""

    placeholder = "<start_of_image>"
    token = "<image_soft_token>"
    defaults = HALVES | {"resample": BILINEAR, "size": {"height": 896, "width": 896}}

    def limited_to(self, most_tokens: int) -> dict[str, Any]:
        if most_tokens < self.n_tokens():
            raise _too_few(most_tokens, self.n_tokens())
        return {}

    def tiles(self, image: Image) -> list[Size]:
        return [(self.settings["size"]["height"], self.settings["size"]["width"])]

    def n_tokens(self, image: Image | None = None) -> int:
        return int(self.config.get("mm_tokens_per_image", 256))

    def text(self, image: Image) -> str:
        return f"\n\n{self.placeholder}{self.token * self.n_tokens()}<end_of_image>\n\n"


class Gemma4Processor(Processor):
    """An image keeps its shape, and is scaled up or down to a budget of cells of 48 x 48 pixels. Each is a token."""

    placeholder = token = "<|image|>"
    defaults: ClassVar = {"resample": BICUBIC, "do_normalize": False, "patch_size": 16, "pooling_kernel_size": 3}
    defaults |= {"max_soft_tokens": 280}
    BUDGETS = (70, 140, 280, 560, 1120)  # that it was trained with

    @property
    def cell(self) -> int:
        return int(self.settings["patch_size"] * self.settings["pooling_kernel_size"])

    def limited_to(self, most_tokens: int) -> dict[str, Any]:
        if most_tokens < min(self.BUDGETS):
            raise _too_few(most_tokens, min(self.BUDGETS))
        return {"max_soft_tokens": max(budget for budget in self.BUDGETS if budget <= most_tokens)}

    def tiles(self, image: Image) -> list[Size]:
        budget = self.settings["max_soft_tokens"]
        scale = math.sqrt(budget * self.cell**2 / (image.height * image.width))
        rows, columns = (math.floor(scale * side / self.cell) for side in (image.height, image.width))
        if rows == 0:
            rows, columns = 1, min(image.width // image.height, budget)
        elif columns == 0:
            rows, columns = min(image.height // image.width, budget), 1
        return [(rows * self.cell, columns * self.cell)]

    def n_tokens(self, image: Image) -> int:
        return math.prod(self.tiles(image)[0]) // self.cell**2

    def text(self, image: Image) -> str:
        return f"<|image>{self.token * self.n_tokens(image)}<image|>"


PROCESSORS: dict[str, type[Processor]] = {
    "idefics3": Idefics3Processor,
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QwenProcessor),
    "gemma3": Gemma3Processor,
    **dict.fromkeys(["gemma4", "gemma4_unified"], Gemma4Processor),
}
