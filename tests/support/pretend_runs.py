"""A user's whole day, on the CPU and then on the pretend device: train, stop, resume, save, evaluate and generate.

    python -m tests.support.pretend_runs FOLDER CASE ...      # writes FOLDER/CASE.pt for each of `CASES`

Both devices are described as an H100, so both make the same choices, and those are a GPU's. It has Triton only in the
cases that ask for it, where the kernels run under the interpreter.
"""

import os
import sys
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

import minitune
import minitune.api
from minitune import allocator, hardware
from minitune.training.optimizer import Optimizer
from tests.support import H100, hurry, newer, pretend_device, rewards
from tests.support.families import VARIANTS
from tests.support.flash import flash_on_cpu
from tests.support.jobs import ROWS, Job, write_jsonl
from tests.support.tiny import LLAMA, write_model

QLORA = "model.quantize=nf4"
FULL = "train.method=full"
SGD = "train.optimizer=sgd"  # AdamW would magnify a rounding in a gradient that is nearly zero
BF16 = "model.dtype=bf16"  # which brings flash attention
OFFLOAD = "train.offload=activations"
KERNELS = "train.kernels=triton"
ADAMW_8BIT = "train.optimizer=adamw8bit"
AS_PAIRS = ["data.response=null", "data.chosen={answer}", "data.rejected={question}", "train.lr=1e-3"]
BY_REWARD = ["train.objective=grpo", f"grpo.rewards={rewards.__file__}:evenness", "grpo.samples=2", "grpo.max_tokens=4"]
EXPERTS = VARIANTS["v2, balanced"]
FEW_EXPERTS = VARIANTS["deepseek-moe, balanced"] | {"n_routed_experts": 4, "num_hidden_layers": 2}
CASES = {
    "dense-lora": (LLAMA, ["lora.dropout=0.1"]),
    "dense-qlora-offloaded": (LLAMA, [QLORA, BF16, OFFLOAD, ADAMW_8BIT]),
    "dense-full": (LLAMA, [FULL, SGD]),
    "experts-lora": (VARIANTS["v3"], [SGD]),
    "few-experts-qlora": (FEW_EXPERTS, [QLORA, BF16, SGD]),
    "experts-qlora": (EXPERTS, [QLORA, BF16, SGD]),
    "experts-full-offloaded": (EXPERTS, [FULL, SGD, OFFLOAD]),
    "new-tokens-offloaded": (LLAMA, ["model.add_tokens=[follows]", SGD, OFFLOAD]),
    "dora": (LLAMA, ["lora.dora=true", QLORA, SGD]),
    "fp8": (LLAMA, [FULL, "model.fp8=true", BF16, SGD]),
    "fp16": (VARIANTS["mistral"], ["model.dtype=fp16", SGD]),
    "alibi": (VARIANTS["falcon-rw"], [SGD]),
    "samples": (LLAMA, ["train.samples=2", "eval.metrics=exact_match", "eval.max_tokens=3", "eval.best=loss", SGD]),
    "weighted": (LLAMA, ["data.weight=weight", SGD]),
    "dpo": (LLAMA, [*AS_PAIRS, "train.objective=dpo", QLORA, BF16, SGD]),
    "orpo": (LLAMA, [*AS_PAIRS, "train.objective=orpo", "data.weight=weight", SGD]),
    "kto": (LLAMA, [*AS_PAIRS, "train.objective=kto", FULL, SGD]),
    "grpo": (LLAMA, [*BY_REWARD, "grpo.beta=0.1", "grpo.temperature=0.8", "eval.metrics=number", SGD]),
    "dense-kernels": (LLAMA | {"num_hidden_layers": 1}, [QLORA, "model.dtype=fp16", ADAMW_8BIT, KERNELS]),
    "experts-kernels": (
        FEW_EXPERTS | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        [QLORA, BF16, SGD, KERNELS],
    ),
    "qwen3.5": (newer.QWEN3_5_MOE | {"rms_norm_eps": 1e-2}, [QLORA, SGD]),  # its norms magnify rounding less
    "qwen3.5-kernels": (newer.QWEN3_5 | {"num_hidden_layers": 1, "layer_types": [newer.LINEAR]}, [SGD, KERNELS]),
    "qwen3.5-full": (newer.QWEN3_5, [FULL, ADAMW_8BIT, OFFLOAD]),
    "gemma-3": (newer.GEMMA3, [BF16, SGD]),
    "gemma-4-e-offloaded": (newer.GEMMA4_E, [QLORA, BF16, SGD, OFFLOAD]),
    "gemma-4-moe": (newer.GEMMA4_MOE, [QLORA, BF16, SGD]),
    "gpt-oss": (newer.GPT_OSS, [QLORA, BF16, SGD]),
    "ministral-3": (newer.MINISTRAL3, [SGD]),
    "phi-4-mini": (newer.PHI4_MINI, [SGD]),
    "plain": (EXPERTS, [QLORA, SGD, "train.kernels=plain"]),
}


@contextmanager
def running_on(device, has_triton):
    """minitune takes `device` for this machine's, wherever it has imported the two functions that say so."""
    card = H100 if has_triton else replace(H100, triton_problem="this device has no Triton")
    stand_ins = {"device_kind": lambda *_: device, "detect": lambda *_: card, "tune_for_cuda": lambda: None}
    originals = vars(hardware) | vars(allocator)
    with ExitStack() as patches:
        if has_triton and device == pretend_device.NAME:
            patches.enter_context(pretend_device.launching_kernels())
        for module in [module for name, module in sys.modules.items() if name.startswith("minitune")]:
            for name, stand_in in stand_ins.items():
                if vars(module).get(name) is originals[name]:
                    patches.enter_context(patch.object(module, name, stand_in))
        yield


def whole_day(model, folder, settings):
    folder.mkdir()
    job = Job(model, folder)
    write_jsonl(job.data, [row | {"weight": 1 + i / 10} for i, row in enumerate(ROWS)])
    with patch.object(Optimizer, "step", autospec=True, side_effect=Optimizer.step) as step:
        minitune.train(job.config, *settings, "train.max_time=0.001s")  # it stops and saves after a step
        steps_before_the_stop = step.call_count
        minitune.train(job.config, *settings)
    trained_on = {parameter.device.type for call in step.call_args_list for parameter in call.args[0].parameters}

    tuned = minitune.load(job.output)
    scores = tuned.evaluate()
    of_steps = job.metrics("reward") or job.metrics("loss")  # GRPO's loss is what rounding leaves of a sum that is 0
    losses = [*of_steps, *job.metrics("eval_loss"), scores.loss if scores.tokens else 0.0]
    answers = [tuned.generate("What follows 3?", max_tokens=4, temperature=t) for t in (0, 0.8)]
    answers += tuned.generate_many(["What follows 3? " * 3] * 2, max_tokens=2, temperature=1, top_k=9, top_p=0.9)
    return {
        "backends": {str(call.args[0].parameters.backend) for call in step.call_args_list},
        "steps": (steps_before_the_stop, step.call_count),
        "devices": trained_on | {tuned.stages.trainer("tuned").model.head.device.type},
        "weights": job.saved(),
        "losses": torch.tensor(losses),
        "answers": answers,
    }


def compare(case, folder):
    config, settings = CASES[case]
    model = write_model(folder / case, config)
    found = {}
    for device in ("cpu", pretend_device.NAME):
        with running_on(device, KERNELS in settings), flash_on_cpu():
            found[device] = whole_day(model, folder / f"{case}-on-{device}", settings)
    return found


def refusals():
    """What the device says to each mistake, or None if it lets it pass."""
    x = torch.ones(3, 3, device=pretend_device.NAME)
    slips = {
        "add": lambda: x + torch.ones(3),
        "add to the host's": lambda: torch.zeros(()).add_(x.sum()),
        "matmul": lambda: torch.ones(3, 3) @ x,
        "list": lambda: torch.cat([x, torch.ones(3, 3)]),
        "index": lambda: x[torch.tensor([0])],
        "generator": lambda: x.normal_(generator=torch.Generator()),
        "float64": lambda: x.double(),
    }
    said = dict.fromkeys(slips)
    for name, slip in slips.items():
        try:
            slip()
        except pretend_device.Refused as refusal:
            said[name] = str(refusal)
    return said


def main(folder, *cases):
    folder = Path(folder)
    os.environ[hurry.SWITCH] = "1"
    os.environ["MINITUNE_CACHE"] = str(folder / "cache")
    pretend_device.install()
    torch.save(refusals(), folder / "refusals.pt")
    for case in cases:
        try:
            found = compare(case, folder)
        except Exception:
            found = {"error": traceback.format_exc()}
        torch.save(found, folder / f"{case}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
