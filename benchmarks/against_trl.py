"""QLoRA on GSM8K in minitune and in TRL: held-out loss, tokens a second and peak memory.

    python benchmarks/against_trl.py --train gsm8k-train.jsonl --test gsm8k-test.jsonl

The files are GSM8K's own (github.com/openai/grade-school-math). Both trainers get the same rows in the same
order, each in a process of its own. Then one judge, transformers with PEFT, scores both adapters on the same
tokens, over the base as bitsandbytes dequantises it. Exits with 1 if ours is over 0.02 above TRL's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from minitune.hardware import detect, peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, BATCH, STEPS, LR, HELD_OUT = 16, 32, 8, 30, 2e-4, 32
WARM_UP_STEPS = 3  # left out of the speed: they pay for compiling kernels and for first touches of memory
HARDWARE = detect()
DTYPE = "bf16" if HARDWARE.bf16 else "fp16" if HARDWARE.kind == "cuda" else "fp32"


def read_rows(path: Path, count: int) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(next(file)) for _ in range(count)]


def turns(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]


def train_minitune(data: Path, output: Path) -> list[float]:
    """Trains, leaves the adapter in output/adapter, and returns each step's seconds."""
    from minitune.cli import main

    settings = {
        "model": {"name": MODEL, "quantize": "nf4", "dtype": DTYPE},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "data": {"train": data, "prompt": "{question}", "response": "{answer}"},
        "train": {"batch_size": BATCH, "lr": LR, "schedule": "constant", "warmup_steps": 0, "shuffle": False},
    }
    overrides = [f"{section}.{key}={value}" for section, keys in settings.items() for key, value in keys.items()]
    if code := main(["train", *overrides, f"output={output}"]):
        sys.exit(code)
    return [json.loads(line)["seconds"] for line in (output / "metrics.jsonl").read_text().splitlines()]


def train_trl(data: Path, output: Path) -> list[float]:
    """With TRL's fastest settings on a CPU: 16 bits, no recomputation, one example in a pass."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    from minitune.hardware import DTYPES

    times: list[float] = []

    class Clock(TrainerCallback):
        def tick(self, *args: Any, **options: Any) -> None:
            if HARDWARE.kind == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_train_begin = on_step_end = tick

    set_seed(0)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=DTYPES[DTYPE],
    )
    micro_batch = 1 if HARDWARE.kind == "cpu" else BATCH
    settings = SFTConfig(
        output_dir=str(output),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=DTYPE == "bf16",
        fp16=DTYPE == "fp16",
        use_cpu=HARDWARE.kind == "cpu",
        save_strategy="no",
        report_to="none",
    )
    chats = map(turns, read_rows(data, BATCH * STEPS))
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[DTYPE], quantization_config=nf4),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in chats]),
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model(str(output / "adapter"))
    return torch.tensor(times, dtype=torch.float64).diff().tolist()


TRAINERS = {"TRL": train_trl, "minitune": train_minitune}


@torch.no_grad()
def judge(adapter: Path | None, rows: list[dict[str, str]]) -> float:
    """The mean loss in fp32 over each answer and its end-of-turn token."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=True)))
    model = (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()
    losses = []
    for chat in map(turns, rows):
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)[:-1])  # less the last newline
        logits = model(ids[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def compare(train: Path, test: Path, folder: Path, repeats: int) -> bool:
    from transformers import AutoTokenizer

    rows, held_out, data = read_rows(train, BATCH * STEPS), read_rows(test, HELD_OUT), folder / "train.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    timed = rows[WARM_UP_STEPS * BATCH :]
    tokens = sum(len(tokenizer.apply_chat_template(turns(row), return_dict=False)) for row in timed)

    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in TRAINERS}
    for repeat in range(repeats):
        for name in TRAINERS:
            output = folder / f"{name}-{repeat}"
            command = [sys.executable, __file__, "--train", str(data), "--worker", name, "--output", str(output)]
            subprocess.run(command, check=True, stdout=sys.stderr)
            seconds, peak = json.loads((output / "measured.json").read_text())
            runs[name].append((judge(output / "adapter", held_out), tokens / sum(seconds[WARM_UP_STEPS:]), peak))

    theirs, ours = ([statistics.median(column) for column in zip(*runs[name], strict=True)] for name in TRAINERS)
    print(f"{HARDWARE.name}, {DTYPE}, torch {torch.__version__}, median of {repeats}")
    print(f"Held-out loss before training: {judge(None, held_out):.4f}\n")
    print("| | held-out loss | tokens/s | peak memory |\n| --- | --- | --- | --- |")
    for name, (loss, speed, peak) in zip(TRAINERS, (theirs, ours), strict=True):
        print(f"| {name} | {loss:.4f} | {speed:,.0f} | {peak / 2**30:.2f} GiB |")
    gap = ours[0] - theirs[0]
    print(f"| minitune against TRL | {gap:+.4f} | {ours[1] / theirs[1]:.2f}x | {ours[2] / theirs[2]:.0%} |")
    return gap <= 0.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--worker", choices=TRAINERS, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        seconds = TRAINERS[args.worker](args.train, args.output)
        (args.output / "measured.json").write_text(json.dumps([seconds, peak_memory(torch.device(HARDWARE.kind))]))
        return 0
    if args.test is None:
        parser.error("--test is required")
    with tempfile.TemporaryDirectory() as folder:
        return 0 if compare(args.train, args.test, Path(folder), args.repeats) else 1


if __name__ == "__main__":
    sys.exit(main())
