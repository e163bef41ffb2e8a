"""minitune's sampler against transformers' `generate`, in the same type, on SmolLM2-135M-Instruct.

    python benchmarks/generate.py --prompts gsm8k-test.jsonl      # github.com/openai/grade-school-math

Every answer has the same number of tokens, and the time includes reading the prompts. transformers tries each of its
ways once, after any compiling, and keeps its fastest. Then the two take turns. Exits with 1 if greedy answers in fp32
differ.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from harness.markdown import table

import minitune
from minitune.checks.choose import choose_dtype
from minitune.hardware import DTYPE_NAMES, detect
from minitune.sampling.draw import Sampling

Answers = list[list[int]]
CASES = {
    "batch": "32 GSM8K prompts",
    "one": "one prompt",
    "samples": "8 samples each of 8 prompts of 500 tokens",
    "qlora": "32 GSM8K prompts, with a QLoRA adapter",
}
WAYS = ("dynamic cache", "static cache", "static cache, compiled")


@dataclass(frozen=True)
class Task:
    """What both sides are asked to write."""

    prompts: list[list[int]]
    new_tokens: int
    samples: int = 1  # of each prompt. With one, it is greedy.


def task_for(case: str, model: minitune.Model, questions: list[str], new_tokens: int) -> Task:
    if case != "samples":
        return Task([model.prompts.encode(text) for text in questions[: 1 if case == "one" else 32]], new_tokens)
    long_prompts = [model.prompts.encode(" ".join(questions[20 * i : 20 * i + 20])) for i in range(8)]
    return Task([tokens[:494] + tokens[-6:] for tokens in long_prompts], new_tokens, samples=8)


def ours(model: minitune.Model, task: Task) -> Answers:
    prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
    answers: Answers = [[] for _ in prompts]
    for drawn in model.write(prompts, Sampling(task.new_tokens, temperature=float(task.samples > 1)), "tuned"):
        answers[drawn.sequence].append(drawn.token)
    return answers


@torch.inference_mode()
def theirs(model: Any, task: Task, way: str) -> Answers:
    from transformers import CompileConfig

    longest = max(map(len, task.prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in task.prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in task.prompts], device=model.device)
    options: dict[str, Any] = {"disable_compile": "compiled" not in way, "do_sample": task.samples > 1}
    if task.samples > 1:
        options |= {"top_k": 0, "num_return_sequences": task.samples}
    if "static" in way:
        options["cache_implementation"] = "static"
    if "compiled" in way:
        options["compile_config"] = CompileConfig()
        options["compile_config"]._compile_all_devices = True  # or a CPU would go without
    written = model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=task.new_tokens, eos_token_id=None, pad_token_id=0, **options
    )
    return list(written[:, longest:].tolist())


def in_transformers(name: str, dtype: torch.dtype, device: str, quantized: bool) -> Any:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    config = nf4 if quantized else None
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device, quantization_config=config).eval()


def with_adapter(model: Any, folder: str) -> Any:
    """A random one of rank 16 on every linear layer, which is saved for minitune to read."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    adapted.save_pretrained(folder)
    return adapted.eval()


def timed(write: Callable[[], Answers]) -> tuple[float, Answers]:
    started = time.perf_counter()
    answers = write()
    return time.perf_counter() - started, answers


def fastest_way(peer: Any, task: Task, ways: list[str]) -> str:
    seconds = {}
    theirs(peer, Task(task.prompts[:1], 2), WAYS[0])  # its weights are read from the disk
    for way in ways:
        try:
            if "compiled" in way:
                theirs(peer, task, way)
            seconds[way], _ = timed(partial(theirs, peer, task, way))
            print(f"transformers, {way}: {seconds[way]:.1f} s", file=sys.stderr, flush=True)
        except Exception as error:  # a compiler may be missing, or may not know bitsandbytes' ops
            print(f"transformers, {way}: failed ({str(error)[:200]})", file=sys.stderr, flush=True)
    return min(seconds, key=seconds.__getitem__)


def compare(case: str, args: argparse.Namespace, dtype: torch.dtype, device: str) -> tuple[list[str], bool]:
    """A row of the table, and whether the answers are as they should be."""
    questions = [json.loads(line)["question"] for line in args.prompts.read_text(encoding="utf-8").splitlines()]
    peer = in_transformers(args.model, dtype, device, quantized=case == "qlora")
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model.dtype={DTYPE_NAMES[dtype]}"]
        if case == "qlora":
            peer = with_adapter(peer, folder)
            settings += [f"model.adapter={folder}", "model.quantize=nf4"]
        model = minitune.load(args.model, *settings)
        model.stops = []
        task = task_for(case, model, questions, args.new_tokens)
        model.evaluate([{"text": "This loads the weights."}])
    first_call, _ = timed(partial(ours, model, task))  # it makes the dense copies too

    way = fastest_way(peer, task, [way for way in WAYS if not any(word in way for word in args.skip)])
    turns = [(timed(partial(theirs, peer, task, way)), timed(partial(ours, model, task))) for _ in range(args.repeats)]
    their_seconds = median(seconds for (seconds, _), _ in turns)
    our_seconds = median(seconds for _, (seconds, _) in turns)
    (_, expected), (_, found) = turns[-1]
    n_tokens = sum(map(len, found))
    n_alike = sum(a == b for a, b in zip(expected, found, strict=True))
    row = [
        CASES[case],
        f"{n_tokens / their_seconds:,.1f} ({way})",
        f"{n_tokens / our_seconds:,.1f}",
        f"{their_seconds / our_seconds:.2f}x",
        f"{their_seconds / first_call:.2f}x",
        "" if task.samples > 1 else f"{n_alike} of {len(found)}",
    ]
    must_be_alike = dtype == torch.float32 and case in ("batch", "one")  # bitsandbytes rounds its scales otherwise
    return row, n_tokens == sum(map(len, expected)) and (n_alike == len(found) or not must_be_alike)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, required=True, help="JSONL with a `question` in each of 160 rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--skip", nargs="+", choices=["static", "compiled"], default=[], help="of transformers' ways")
    parser.add_argument("--dtype", choices=["auto", "bf16", "fp16", "fp32"], default="auto")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    hardware = detect()
    dtype = choose_dtype(args.dtype, hardware, "auto")
    print(f"{hardware.name}, {DTYPE_NAMES[dtype]}, torch {torch.__version__}\n", flush=True)
    rows, verdicts = zip(*(compare(case, args, dtype, hardware.kind) for case in args.cases), strict=True)
    columns = ["", "transformers, tokens/s", "minitune", "Speed-up", "On the first call", "Equal answers"]
    print(table(columns, list(rows)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
