"""Merging what a run learned into its base's weights, a tensor at a time.

    W' = W + scale B A        added in fp32, and rounded once, so that the change survives: see weights/rounding.py

After DoRA, each row of W' is then brought to its trained length.

A QLoRA adapter learned beside the 4-bit W, and has partly learned to make up for its rounding. So by default that
is the W here too: the export is the very model that was evaluated, and not merely one like it.
"""

import copy
import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.checks.edits import MAGNITUDES, edits_in_model
from minitune.errors import UserError, logger
from minitune.hardware import CPU, DTYPE_NAMES
from minitune.layers.lora import LoRA
from minitune.models.forks import is_ours
from minitune.ops.backend import Backend
from minitune.ops.edits import is_edited
from minitune.ops.nf4 import NF4Weight
from minitune.store.prompt_settings import FILE as PROMPT_SETTINGS
from minitune.weights.identity import BaseIdentity
from minitune.weights.key_mapping import HEAD, dense
from minitune.weights.load import base_weights, check_checkpoint, is_finite
from minitune.weights.new_tokens import start_rows
from minitune.weights.rounding import Weights
from minitune.weights.source import ModelSource


class Merger:
    """Gives each weight of the merged model when it is asked for, and keeps none."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, rounds_as_trained: bool) -> None:
        beyond_weights = [op for op in edits_in_model() if op != "lora"]
        if beyond_weights:
            raise UserError(
                f"the code of {' and '.join(beyond_weights)} has been edited, and an export holds only "
                "weights: other programs would compute something else. Use the model through minitune.load, or undo "
                "the edit."
            )
        self.lora_is_edited = is_edited("lora")
        self.rounds_as_trained = rounds_as_trained
        self.source = source
        self.model = source.build(dtype, Backend())  # it stays empty, and only says what goes where
        self.stored = check_checkpoint(self.model, source.checkpoint)
        self.weights = base_weights(self.model)
        self.loras = self.model.loras()

        buffers = dict(self.model.named_buffers())  # V3's selection bias stays fp32
        self.slots = {}
        for name, weight in self.weights.items():
            slot_dtype = buffers[name].dtype if name in buffers else dtype
            self.slots[name] = torch.empty(weight.shape, dtype=slot_dtype, device="meta")
        # A model that minitune has made is all of it trained, though its base is not at hand.
        self.is_trained_in_full = not self.loras and not source.nf4 and source.files.find(PROMPT_SETTINGS) is not None
        self.squared_norms = defaultdict[str, float](float)

    def merged(self, name: str) -> Tensor:
        dtype = self.slots[name].dtype
        rounded = self.unrounded(name).rounded(dtype, name)
        if not is_finite(rounded):
            raise UserError(f"{name} is not finite in {DTYPE_NAMES[dtype]}. Add model.dtype=fp32.")
        return rounded

    def unrounded(self, name: str) -> Weights:
        trained = self.source.trained
        base = self._stored(name)
        is_trained_in_full = self.is_trained_in_full or (trained is not None and name in trained.keys)

        token_rows = {self.model.names.embedding_weight: "embedding_rows", HEAD: "head_rows"}.get(name)
        if token_rows and len(base) != len(self.slots[name]):
            base = self._resized(base, len(self.slots[name]))
        tuned = base
        if trained and token_rows in trained.token_ids:
            tuned = base.clone()
            tuned[trained.token_ids[token_rows]] = trained.read(f"{token_rows}.rows").float()

        layer = name.removesuffix(".weight")
        if layer in self.loras:
            # The embedding's inputs are its rows, and a linear layer's are its columns.
            adapted = self._adapted(layer, tuned.T).T if token_rows == "embedding_rows" else self._adapted(layer, tuned)
            self._count(change=adapted - tuned, weight=adapted)
            tuned = adapted.contiguous()

        if not is_finite(tuned):
            raise UserError(
                f"{name} is not finite in any number type: what is stored has a NaN or an infinity. If its training "
                "diverged, train it again with a lower train.lr. If not, a file is damaged: put back a copy."
            )
        return Weights(tuned, None if is_trained_in_full else base)

    def check_base(self) -> None:
        """Once the weights have been read, which is how a base is known, and before the export gets its name."""
        self.source.check_base(BaseIdentity(self.stored))

    def report_drift(self) -> None:
        whole = self.squared_norms["weight"]
        if not whole:
            return
        share = {name: f"{math.sqrt(square / whole):.2%}" for name, square in self.squared_norms.items()}
        logger.info(f"The adapter moves its weights by {share['change']}.")
        if "quantising" not in share:
            return
        if self.rounds_as_trained:
            meaning = "That difference is kept, so the export scores as the run did."
        else:
            meaning = (
                "The export has the original, so it scores otherwise than the run did: "
                "compare them with `minitune eval`."
            )
        logger.info(f"The 4-bit base is {share['quantising']} from the original. {meaning}")

    def _stored(self, name: str) -> Tensor:
        """In fp32: from the run or its adapter if they hold it, and else from the base."""
        for tensors in (self.source.trained, self.source.replaced):
            if tensors and name in tensors.keys:
                return tensors.read(name).float()

        stored = self.stored.read(name, CPU)
        original = dense(stored).float()
        is_used_as_stored = isinstance(stored, NF4Weight) or self.stored.is_dense_on_purpose(name)
        if is_used_as_stored or not isinstance(self.weights[name], NF4Weight):
            return original
        rounded = dense(NF4Weight.quantize(original))
        self._count(quantising=rounded - original)
        return rounded if self.rounds_as_trained else original

    def _resized(self, matrix: Tensor, n_rows: int) -> Tensor:
        """A copy of the embedding or the head, in which new rows start as they do in the unmerged model."""
        resized = F.pad(matrix, (0, 0, 0, n_rows - len(matrix)))
        start_rows(resized, set(range(len(matrix), n_rows)), self.source.tokenizer, len(matrix))
        return resized

    def _adapted(self, layer: str, weight: Tensor) -> Tensor:
        """weight: [outputs, inputs]"""
        assert self.source.trained is not None
        lora = self.loras[layer]
        tensors = {key: self.source.trained.read(f"{layer}.lora.{key}").float() for key in lora.state_dict()}
        if self.lora_is_edited or not is_ours(type(lora)):
            lora = copy.deepcopy(lora).eval()
            lora.load_state_dict(tensors, assign=True)
            return weight + _matrix_of(lora, weight.shape[1], layer)

        adapted = weight + lora.scale * (tensors["B"] @ tensors["A"])
        if "magnitude_vector" in tensors:  # DoRA
            return tensors["magnitude_vector"][:, None] * F.normalize(adapted, dim=1)
        return adapted

    def _count(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.squared_norms[name] += float(tensor.norm()) ** 2


@torch.no_grad()
def _matrix_of(lora: LoRA, inputs: int, layer: str) -> Tensor:
    """A linear function's matrix is what it makes of the unit vectors. Any other function has none."""
    columns = [lora(F.one_hot(indices, inputs).float()) for indices in torch.arange(inputs).split(1024)]
    matrix = torch.cat(columns).T

    generator = torch.Generator().manual_seed(0)
    for magnitude in MAGNITUDES:
        x = magnitude * torch.randn(8, inputs, generator=generator)
        expected = lora(x)
        if not (x @ matrix.T - expected).norm() <= 1e-4 * expected.norm():
            raise UserError(
                f"LoRA.forward has been edited, and on {layer} it is no longer linear in its input, so no merged "
                "weight computes the same. Use the model unmerged, through minitune.load."
            )
    return matrix
