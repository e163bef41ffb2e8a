"""What FP8 matmuls and 8-bit AdamW cost in loss: full fine-tuning of SmolLM2-135M on GSM8K, three ways.

    python benchmarks/precision.py --train gsm8k-train.jsonl --test gsm8k-test.jsonl

Exits with 1 if FP8's held-out loss is over 5% above bf16's, or 8-bit AdamW's over 1% above AdamW's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WAYS = {"bf16, AdamW": ([], 0), "bf16, 8-bit AdamW": (["train.optimizer=adamw8bit"], 0.01)}
WAYS |= {"FP8, AdamW": (["model.fp8=true"], 0.05)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    settings = ["model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "model.dtype=bf16", "train.method=full"]
    settings += [f"data.train={args.train}", f"data.eval={{path: {json.dumps(args.test)}, limit: 32}}"]
    settings += ["data.prompt={question}", "data.response={answer}", "train.batch_size=4", "train.lr=1e-4"]
    settings += [f"train.steps={args.steps}", "train.save_every=null"]

    print("| | Held-out loss before | after | against the first row | Mean training loss |\n|" + " --- |" * 5)
    finals, passed = [], True
    for name, (more, limit) in WAYS.items():
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, str(ROOT / "train.py"), *settings, *more, f"output={output}"]
            subprocess.run(command, check=True, stdout=sys.stderr)
            lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
        finals.append(lines[-1]["eval_loss"])
        gap, mean = finals[-1] / finals[0] - 1, statistics.mean(line["loss"] for line in lines if "loss" in line)
        print(f"| {name} | {lines[0]['eval_loss']:.4f} | {finals[-1]:.4f} | {gap:+.2%} | {mean:.4f} |", flush=True)
        passed &= gap <= limit
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
