"""What `model.as_started()` swaps in: a copy of the trained parameters, taken before the first step.

The frozen weights need no copy, so with LoRA this is one more set of adapters, and never a second model.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from minitune.distributed.ranks import full_tensor, is_sharded
from minitune.errors import UserError
from minitune.models.decoder import Decoder

Slot = tuple[nn.Module, str]  # a module, and the name of one of its own parameters


class StartingWeights:
    """Each copy is kept where its parameter is, and sharded if that is."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self.copies: dict[Slot, Tensor] = {}
        self.is_past = False  # the weights have moved on, so it is too late for a copy
        model.swap_in_start = self.swapped_in

    def keep(self) -> None:
        if self.copies:
            return
        if self.is_past:
            raise UserError(
                "as_started() needs a copy of the weights as they began, and none was kept. Call it in every step, "
                "the first too, or call trainer.keep_start() before the first update."
            )
        for module in self.model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    self.copies[module, name] = parameter.detach().clone()

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Under FSDP, a block has whole parameters only while it runs, so that is when they are swapped."""
        self.keep()
        with ExitStack() as stack:
            for unit in (self.model.embedding, *self.model.blocks):
                inside = set(unit.modules())
                sharded = [(m, name) for m, name in self.copies if m in inside and is_sharded(getattr(m, name))]
                if sharded:
                    stack.enter_context(self._swapped_while_running(unit, sharded))
            whole = [(module, name) for module, name in self.copies if not is_sharded(getattr(module, name))]
            stack.enter_context(self._swapped(whole))
            yield

    @contextmanager
    def _swapped(self, slots: list[Slot]) -> Iterator[None]:
        trained = {(module, name): getattr(module, name) for module, name in slots}
        try:
            for (module, name), parameter in trained.items():
                start = full_tensor(self.copies[module, name]).to(parameter.device, parameter.dtype)
                setattr(module, name, nn.Parameter(start, requires_grad=False))
            yield
        finally:
            for (module, name), parameter in trained.items():
                setattr(module, name, parameter)

    @contextmanager
    def _swapped_while_running(self, unit: nn.Module, slots: list[Slot]) -> Iterator[None]:
        """The hooks go inside FSDP's own: after it gathers the parameters, and before it drops them."""
        swap = ExitStack()

        def before(*_: object) -> None:
            swap.enter_context(self._swapped(slots))

        def after(*_: object) -> None:
            swap.close()

        with unit.register_forward_pre_hook(before), unit.register_forward_hook(after, prepend=True), swap:
            yield
