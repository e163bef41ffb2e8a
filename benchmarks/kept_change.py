"""How much of a short DPO run's change each export keeps, as transformers measures it.

python benchmarks/kept_change.py --run lora --exports bf16 fp16 f16.gguf bf16.gguf q8_0.gguf q4_k_m.gguf

The change is in the log-odds of the chosen answers, against the same export of the base. The whole of it is that of the
trained weights in fp32, with an adapter left unmerged. transformers dequantises a GGUF, so only its weights count.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import minitune
from minitune.config.reader import read_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = Path(__file__).resolve().parents[1] / "configs/quickstart/pairs-train.jsonl"
DATA = {"train": str(PAIRS), "prompt": "{order}", "chosen": "{meant}", "rejected": "You asked for this: {order}"}
RUNS = {"lora": [], "qlora": ["model.quantize=nf4"], "full": ["train.method=full"]}


def load(path: Path) -> nn.Module:
    if path.suffix == ".gguf":
        return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


@torch.no_grad()
def log_odds(model: nn.Module, pairs: list[minitune.Example]) -> Tensor:
    branches = [branch for pair in pairs for branch in pair.branches]
    tokens = pad_sequence([torch.from_numpy(branch.tokens).long() for branch in branches], batch_first=True)
    is_target = pad_sequence([torch.from_numpy(branch.supervised) for branch in branches], batch_first=True)[:, 1:]
    hidden = model.get_decoder()(tokens).last_hidden_state[:, :-1]
    scores = torch.zeros(is_target.shape)
    scores[is_target] = -cross_entropy(model.lm_head(hidden[is_target]), tokens[:, 1:][is_target], reduction="none")
    chosen, rejected = scores.sum(dim=1).view(-1, 2).T
    return chosen - rejected


def export(name: Path | str, overrides: list[str], kind: str, folder: Path) -> Path:
    number_type, _, gguf = kind.partition(".")
    if gguf:
        return minitune.load(name, *overrides).export(folder / kind, type=number_type, check=False, overwrite=True)
    return minitune.load(name, *overrides, f"model.dtype={kind}").export(folder / kind, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=RUNS, default="lora")
    parser.add_argument("--dtype", default="auto", help="to train in")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=16, help="to measure on")
    parser.add_argument("--exports", nargs="+", default=["bf16", "fp16", "f16.gguf", "bf16.gguf", "q8_0.gguf"])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = {"objective": "dpo", "steps": args.steps, "batch_size": 4}
        config = {"model": {"name": MODEL, "dtype": args.dtype}, "data": DATA, "train": train, "output": f"{name}/run"}
        run = minitune.train(config, *RUNS[args.run])
        pairs = list(minitune.load(run).held_out(None))[: args.pairs]
        of_base = [one for one in RUNS[args.run] if one.startswith("model.")]

        model = load(export(MODEL, of_base, "fp32", folder))
        before = log_odds(model, pairs)
        if read_config(run / "config.yaml").train.method == "full":
            model.load_state_dict(load_file(max(run.glob("checkpoints/*/model.safetensors"))), strict=False)
        else:
            model = PeftModel.from_pretrained(model, run / "adapter")
        whole = log_odds(model, pairs) - before

        print(f"The change is {whole.mean():.3f} nats a pair.\n\n| {args.run} | kept |")
        for kind in args.exports:
            before = log_odds(load(export(MODEL, of_base, kind, folder)), pairs)
            change = log_odds(load(export(run, [], kind, folder)), pairs) - before
            print(f"| {kind} | {change.mean() / whole.mean():.0%} |", flush=True)


if __name__ == "__main__":
    main()
