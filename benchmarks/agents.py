"""GRPO with a tool against TRL's `tools=`, with no vLLM, and the time of a long episode against a short one's.

    python benchmarks/agents.py --model /tmp/follower

The task is to follow a trail of pages: three calls and an answer, so four turns. Each page has random words and leads
to a random page, so a group's episodes differ from their first result on. Unless `--model` is there already,
SmolLM2-135M-Instruct is first taught that by SFT, under the Qwen2.5 template that TRL ships and can parse.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.markdown import table
from post_training import compare
from trainers import SAMPLES, distinct_share, read_page

import minitune
from minitune.checks.choose import choose_dtype
from minitune.hardware import DTYPE_NAMES, detect

CALLS = 3


def question(n_calls: int) -> dict[str, str]:
    return {"role": "user", "content": f"Follow the trail from page {100 * n_calls + random.randrange(100)}."}


def demonstration(n_calls: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [question(n_calls)]
    for _ in range(n_calls):
        page = int(messages[-1]["content"].split()[-1].strip("."))
        call = {"type": "function", "function": {"name": "read_page", "arguments": {"page": page}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": read_page(page)}]
    messages.append({"role": "assistant", "content": f"The trail ends at: {messages[-1]['content']}"})
    return {"messages": messages, "tools": [minitune.tool_schema(read_page)]}


def teach(folder: Path) -> None:
    from trl.chat_template_utils import qwen2_5_chat_template

    with tempfile.TemporaryDirectory() as scratch:
        template = Path(scratch) / "template.jinja"
        template.write_text(qwen2_5_chat_template)
        settings = {
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {"chat_template": template},
            "train": {"batch_size": 2, "lr": 1e-3},
            "output": Path(scratch) / "run",
        }
        rows = [demonstration(n_calls) for n_calls in [1, 2, 3, 3, 3, 3, 5, 12] * 8]
        minitune.load(minitune.train(settings, data=rows)).export(folder)


def time_by_turns(model: Path, n_turns: int) -> list[str]:
    """One group, sampled and trained. The step before it warms up."""
    grpo = {"tools": [read_page], "rewards": [distinct_share], "max_turns": n_turns}
    grpo |= {"max_tokens": 64, "max_result_tokens": 48}
    train = {"objective": "grpo", "batch_size": 1, "recompute": "none"}
    trainer = minitune.Trainer({"model": {"name": model}, "data": {"max_length": 256}, "train": train, "grpo": grpo})
    for n_calls in (1, n_turns - 1):
        prompts = trainer.encode([{"prompt": [question(n_calls)]}])
        started = time.perf_counter()
        metrics = trainer.forward_backward(prompts)
        trainer.optim_step()
        seconds = time.perf_counter() - started
    n_tokens = metrics["computed_tokens"]
    figures = [f"{metrics['turns']:.1f}", f"{n_tokens:,}", f"{metrics['sampling_seconds']:.1f}", f"{seconds:.1f}"]
    return [*figures, f"{1000 * seconds / n_tokens:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="where the taught model is kept")
    parser.add_argument("--batch-size", type=int, default=2, help="prompts")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--sizes", type=int, nargs="*", default=[2, 4], help="of TRL's passes. With none, it is not run."
    )
    parser.add_argument("--turns", type=int, nargs="*", default=[4, 40])
    args = parser.parse_args()

    random.seed(0)
    if not args.model.exists():
        teach(args.model)
    if args.sizes:
        hardware = detect()
        job = {"objective": "grpo", "tools": True, "model": str(args.model), "batch_size": args.batch_size}
        job |= {"device": hardware.kind, "dtype": DTYPE_NAMES[choose_dtype("auto", hardware, "auto")]}
        rows = [{"prompt": [question(CALLS)]} for _ in range(args.steps * args.batch_size)]
        print(compare(job, rows, "Episodes", args.batch_size * SAMPLES, args.sizes, args.repeats))
    lines = [time_by_turns(args.model, n_turns) for n_turns in args.turns]
    print(table(["Turns", "Tokens trained", "Sampling, s", "Step, s", "ms a token"], lines))


if __name__ == "__main__":
    main()
