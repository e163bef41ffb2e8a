"""A real model from end to end: its logits against transformers', a few QLoRA steps, an export, and that one's answer.

    python benchmarks/real_weights.py        # SmolLM3-3B: a download of 6 GB, 12 GB more of disk, and 16 GiB of RAM

It runs in fp32 on the CPU, one model at a time. Exits with 1 if the logits differ, if the loss does not fall, or if
transformers finds another loss or another answer in the export than minitune does in the run.
"""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import minitune
from minitune.batch import Example
from minitune.data.dataset import load_dataset
from minitune.data.packing import Packing, pack
from minitune.sampling.draw import Sampling

CHATS = Path(__file__).resolve().parents[1] / "configs" / "samples" / "reasoning.jsonl"
QUESTION = [{"role": "user", "content": "What is 36 + 27?"}]
EXACTLY = ("model.dtype=fp32", "train.device=cpu")
MOST_TOKENS = 40
LIMIT = 1e-4


def in_transformers(name: str | Path) -> Any:
    from transformers import AutoModelForCausalLM

    gc.collect()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def their_logits(model: Any, examples: list[Example]) -> Tensor:
    """Of the rows that predict a supervised token, one example at a time."""
    logits = [model(torch.from_numpy(e.tokens).long()[None]).logits[0, :-1][e.supervised[1:]] for e in examples]
    return torch.cat(logits)


@torch.no_grad()
def our_logits(name: str, examples: list[Example]) -> Tensor:
    """The same rows, packed behind their shared prefix."""
    model = minitune.load(name, *EXACTLY).stages.trainer("tuned").model
    (batch,) = pack(examples, Packing(2**20, share=True, skip=True))
    logits = model.logits(model.hidden_states(model.embed(batch.tokens), batch))
    return torch.cat([logits[batch.owners == i] for i in range(len(examples))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        settings = [f"model.name={args.model}", "model.quantize=nf4", f"data.train={CHATS}", f"data.eval={CHATS}"]
        settings += [f"train.steps={args.steps}", "train.batch_size=4", "train.lr=5e-4", "train.samples=0"]
        minitune.train({}, *settings, *EXACTLY, f"output={run}")
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        before, *_, after = (line["eval_loss"] for line in lines if "eval_loss" in line)

        tuned = minitune.load(run)
        examples = list(load_dataset(tuned.config.data, tuned.encoder, 0).train)
        prompt = tuned.prompts.encode(QUESTION)
        our_answer = [drawn.token for drawn in tuned.write([prompt], Sampling(MOST_TOKENS), "tuned")]
        text = tuned.tokenizer.decode(our_answer)
        merged = tuned.export(Path(folder, "merged"))
        del tuned

        exported = in_transformers(merged)
        targets = torch.cat([torch.from_numpy(e.tokens[e.supervised]).long() for e in examples])
        their_loss = F.cross_entropy(their_logits(exported, examples), targets).item()
        written = exported.generate(torch.tensor([prompt]), max_new_tokens=MOST_TOKENS, do_sample=False)
        answers_alike = written[0, len(prompt) :].tolist() == our_answer
        del exported

    expected = their_logits(in_transformers(args.model), examples)
    gc.collect()
    error = ((our_logits(args.model, examples) - expected).norm() / expected.norm()).item()

    print(f"The base's logits differ from transformers' by {error:.1e} of their size, on {len(expected)} rows.")
    print(f"{args.steps} QLoRA steps took the loss on the training chats from {before:.4f} to {after:.4f}.")
    print(f"minitune answers {text!r}.")
    print(f"In transformers, the export's loss is {their_loss:.4f}, and its answer is the same: {answers_alike}.")
    return 0 if error < LIMIT and after < before and abs(their_loss - after) < LIMIT and answers_alike else 1


if __name__ == "__main__":
    sys.exit(main())
