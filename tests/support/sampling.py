"""Generating from a bare decoder, and a stand-in for a CUDA graph."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from minitune.sampling.draw import Sampling
from minitune.sampling.sampler import SLOTS, Sampler


def sampler_of(model, spare=2**30, next_logits=None, **limits):
    sampler = Sampler(model.eval(), next_logits or model.next_logits, model.head.device, spare, SLOTS, 1024)
    return replace(sampler, **limits)


def write(sampler, prompts, max_tokens=8, stops=(), **sampling):
    """Each prompt's tokens, and their log-probabilities."""
    tokens, log_probabilities = [[] for _ in prompts], [[] for _ in prompts]
    for drawn in sampler.generate(prompts, stops, Sampling(max_tokens, **sampling)):
        tokens[drawn.sequence].append(drawn.token)
        log_probabilities[drawn.sequence].append(drawn.log_probability)
    return tokens, log_probabilities


class Recording(TorchDispatchMode):
    """Keeps each op with the very tensors that it was given, as a graph keeps addresses. It refuses to wait."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten.append((value, value.clone()))
        return self.call(op, *args, **kwargs or {})

    def call(self, function, *args, **kwargs):
        with _disable_current_modes():
            result = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, result))
        return result

    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def graphs_on_cpu():
    """Yields the recordings. As with a graph, recording leaves no trace, and a replay runs none of the Python."""
    from triton.runtime.interpreter import GridExecutor

    recordings, launch = [], GridExecutor.__call__

    def capture_graph(run):
        recording = Recording()
        with (
            patch.object(GridExecutor, "__call__", lambda *args, **options: recording.call(launch, *args, **options)),
            recording,
        ):
            output = run()
        with torch.inference_mode():
            for tensor, before in reversed(recording.overwritten):
                tensor.copy_(before)
        recordings.append(recording)

        def replay():
            with torch.inference_mode():
                recording.replay()
            return output

        return replay

    with (
        patch("minitune.sampling.cuda_graph.capture_graph", capture_graph),
        patch("minitune.sampling.cuda_graph.can_capture_graph", return_value=True),
    ):
        yield recordings
