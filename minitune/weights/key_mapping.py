"""Where a checkpoint keeps each of the model's weights. Mostly that is under the weight's own name. But:

    a multimodal checkpoint has a prefix     model.layers.0...    model.language_model.layers.0...
                                                                  language_model.model.layers.0...
    a layer's experts may be one tensor      experts.3.down_proj.weight       experts.down_proj[3]
    and a joined gate and up may be two      experts.3.gate_up_proj.weight    experts.3.gate_proj.weight, and up_proj

A model that is written out has its base's keys, and *carries* what was not loaded, such as a vision tower.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.hardware import CPU
from minitune.models.families.multimodal import WRAPPERS
from minitune.models.reward_model import SCORE
from minitune.models.spec import Spec
from minitune.models.vision import TOWER
from minitune.ops.backend import Backend
from minitune.ops.nf4 import BLOCK, NF4Parts, NF4Weight, block_scales
from minitune.weights.checkpoint import MXFP4_CODES, Checkpoint
from minitune.weights.write import LazyTensors

HEAD = "lm_head.weight"
# As files have them -> as we do.
PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "vision_tower.vision_model.": "model.vision_tower.",
    "model.vision_tower.vision_model.": "model.vision_tower.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
    "model.vision_embedder.": "model.embed_vision.",
}
NEVER_LOADED = re.compile(r"(model\.)?(audio_tower|embed_audio|mtp)\.")
EXPERT = re.compile(
    r"(?P<layer>.*\.experts)\.(?P<number>[0-9]+)\.(?P<part>gate_up|gate|up|down)_proj\.(?P<kind>weight|bias)"
)

Weight = Tensor | NF4Weight


def text_name(name: str) -> str:
    """As the text model would have it on its own."""
    for prefix, ours in PREFIXES.items():
        if name.startswith(prefix):
            return ours + name.removeprefix(prefix)
    return name


def in_wrapper(name: str, spec: Spec) -> str:
    """As transformers' classes have it, whatever their files say."""
    if spec.wrapper is None or not name.startswith("model.") or TOWER.match(f"{name}."):
        return name
    return WRAPPERS[spec.wrapper.values["model_type"]].prefix + name.removeprefix("model.")


def is_beside_text(name: str) -> bool:
    return bool(TOWER.match(name) or NEVER_LOADED.match(name))


class Piece(NamedTuple):
    """A stored tensor, or one expert's part of it."""

    stored: str
    expert: int | None = None
    half: int | None = None  # of that expert's rows: 0 for the gate, and 1 for up
    is_transposed: bool = False

    def within(self, tensor: Tensor) -> Tensor:
        """A view of the stored tensor."""
        if self.expert is not None:
            tensor = tensor[self.expert]
        if self.is_transposed:
            tensor = tensor.T
        return tensor if self.half is None else tensor.chunk(2)[self.half]


class StoredWeights:
    """A checkpoint as the model sees it: under the model's names, and in its shapes."""

    def __init__(self, spec: Spec, weights: Iterable[str], checkpoint: Checkpoint) -> None:
        self.spec = spec
        self.checkpoint = checkpoint
        self.stored = {text_name(name).removesuffix(MXFP4_CODES): name for name in checkpoint.names}

        # Qwen3-VL was released with its stacks one way round, and transformers now saves them the other.
        self.has_inputs_first = spec.stacks_inputs_first
        down = next((name for name in checkpoint.names if name.endswith("experts.down_proj")), None)
        if self.has_inputs_first and down:
            self.has_inputs_first = checkpoint.shape(down)[-1] == spec.hidden

        self.pieces = {name: self._find(name) for name in weights}
        self.new = [SCORE] if spec.reward_head and not spec.reward_head.is_stored else []
        self.missing = [name for name, pieces in self.pieces.items() if not pieces and name not in self.new]

        used = {piece.stored for pieces in self.pieces.values() for piece in pieces}
        self.loaded = used | ({self.stored[HEAD]} if HEAD in self.stored else set())  # a tied head is compared
        unused = {name: stored for name, stored in self.stored.items() if stored not in used and name != HEAD}
        self.carried = [stored for name, stored in unused.items() if is_beside_text(name) or spec.is_carried(name)]
        carried = set(self.carried)
        self.extra = [stored for name, stored in unused.items() if stored not in carried and not spec.is_extra(name)]

    def stored_name(self, name: str) -> str:
        """With the checkpoint's prefix, whether or not it has such a tensor."""
        if name in self.stored or name == SCORE:
            return self.stored.get(name, name)
        prefix = self.stored.get("model.norm.weight", "model.").removesuffix("norm.weight")
        if name.startswith("model.") and not TOWER.match(name):
            return prefix + name.removeprefix("model.")
        return f"language_model.{name}" if name == HEAD and prefix.startswith("language_model.") else name

    def _find(self, name: str) -> list[Piece]:
        if name in self.stored:
            return [Piece(self.stored[name])]
        if name.replace(".multimodal_embedder.", ".") in self.stored:  # as the files of Gemma 4's 12B have it
            return [Piece(self.stored[name.replace(".multimodal_embedder.", ".")])]

        # A tied model's one matrix may be stored as the embedding, as the head, or as both.
        embedding = self.spec.names.embedding_weight
        other = {embedding: HEAD, HEAD: embedding}.get(name)
        if (self.spec.tied or self.spec.untied) and other in self.stored:
            return [Piece(self.stored[other])]

        expert = EXPERT.fullmatch(name)
        if expert is None:
            return []
        layer, number, part, kind = expert.groups()
        stack = f"{layer}.{'down' if part == 'down' else 'gate_up'}_proj{'_bias' if kind == 'bias' else ''}"
        if stack in self.stored:
            is_transposed = self.has_inputs_first and kind == "weight"
            return [Piece(self.stored[stack], int(number), {"gate": 0, "up": 1}.get(part), is_transposed)]
        halves = [f"{layer}.{number}.{half}_proj.{kind}" for half in ("gate", "up")]
        if part == "gate_up" and all(half in self.stored for half in halves):
            return [Piece(self.stored[half]) for half in halves]
        return []

    def origin(self, name: str) -> str:
        """The stored tensor to name in a message."""
        return self.pieces[name][0].stored

    def expected_shapes(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """From those of the model's weights to those that the stored tensors must have."""
        expected = {}
        for name, whole in shapes.items():
            pieces = self.pieces[name]
            for piece in pieces:
                shape = whole
                if len(pieces) > 1:
                    shape = (whole[0] // 2, *whole[1:])
                if piece.half is not None:
                    shape = (whole[0] * 2, *whole[1:])
                if piece.is_transposed:
                    shape = shape[::-1]
                expected[piece.stored] = shape if piece.expert is None else (piece.expert + 1, *shape)  # the last wins
        return expected

    def read(self, name: str, device: torch.device) -> Weight:
        """A dense tensor may still be a view of the file."""
        if name in self.new:
            return torch.zeros(1, self.spec.hidden, device=device)
        first, *others = (self._read_piece(piece, device) for piece in self.pieces[name])
        return _one_below_the_other(first, *others) if others else first

    def is_dense_on_purpose(self, name: str) -> bool:
        """If it is dense, a 4-bit checkpoint's author left it so."""
        return self.checkpoint.storage.kind == "nf4" and not (EXPERT.fullmatch(name) and self._lacks_4_bit_experts)

    @cached_property
    def _lacks_4_bit_experts(self) -> bool:
        """transformers stacks a layer's experts, and bitsandbytes then cannot quantise any."""
        has_some = any(".experts." in name and self.checkpoint.is_quantized(name) for name in self.checkpoint.names)
        return not has_some and not self.spec.keeps_dense_experts

    def _read_piece(self, piece: Piece, device: torch.device) -> Weight:
        if piece.expert is None:
            return self.checkpoint.read(piece.stored, device)
        if piece.stored.endswith(MXFP4_CODES):
            return self.checkpoint.read_mxfp4(piece.stored, piece.expert, device)
        return piece.within(dense(self.checkpoint.read(piece.stored, CPU))).to(device)

    # The other way.

    def as_stored(self, weights: LazyTensors, dtype: torch.dtype) -> LazyTensors:
        """The whole of a dense checkpoint. What is carried is copied, or made `dtype` if it was quantised."""
        contents = defaultdict(list)  # for each tensor to write: the weights that go in it
        slots = {}
        own_matrices = {self.spec.names.embedding_weight, HEAD, SCORE}
        shapes = self.expected_shapes({name: tuple(x.shape) for name, x in weights.slots.items()})
        for name, slot in weights.slots.items():
            pieces = [Piece(self.stored_name(name))] if name in own_matrices else self.pieces[name]
            for piece in pieces:
                key = piece.stored.removesuffix(MXFP4_CODES)
                contents[key].append((name, piece))
                slots[key] = slot if name in own_matrices else slot.new_empty(shapes[piece.stored])
        for name in self.carried:
            kept_dtype = dtype if self.checkpoint.is_quantized(name) else self.checkpoint.shards.read(name).dtype
            slots[name] = torch.empty(self.checkpoint.shape(name), dtype=kept_dtype, device="meta")

        fetch_weight = lru_cache(maxsize=1)(weights.fetch)  # a joined gate and up is asked for twice

        def fetch(key: str) -> Tensor:
            if key not in contents:
                is_quantized = self.checkpoint.is_quantized(key)
                return dense(self.checkpoint.read(key, CPU)) if is_quantized else self.checkpoint.shards.read(key)
            name, piece = contents[key][0]
            if len(self.pieces[name]) > 1:
                return fetch_weight(name).chunk(2)[self.pieces[name].index(piece)]
            if piece.expert is None:
                return weights.fetch(name)
            stack = torch.empty(slots[key].shape, dtype=fetch_weight(name).dtype)
            for name, piece in contents[key]:
                piece.within(stack).copy_(fetch_weight(name))
            return stack

        return LazyTensors(slots, fetch)


def dense(weight: Weight) -> Tensor:
    return weight.dequantize(torch.float32, Backend()) if isinstance(weight, NF4Weight) else weight


def _one_below_the_other(top: Weight, bottom: Weight) -> Weight:
    """Two NF4 matrices keep their codes, and their scales are written out, so nothing is rounded again."""
    if not (isinstance(top, NF4Weight) and isinstance(bottom, NF4Weight)) or top.shape.numel() % BLOCK:
        return torch.cat([dense(top), dense(bottom)])
    packed = torch.cat([top.parts.packed, bottom.parts.packed])
    scales = torch.cat([block_scales(top.parts), block_scales(bottom.parts)])
    rows, columns = top.shape
    return NF4Weight(NF4Parts.with_plain_scales(packed, top.parts.levels, scales), torch.Size([2 * rows, columns]))
