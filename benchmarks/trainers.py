"""One timed run of one trainer, in a process of its own. `compare.py` starts these.

    python benchmarks/trainers.py JOB.json

Nothing is imported before the trainer asks for it, since the time to the first step counts imports.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
RANK, ALPHA, BATCH, LR = 16, 32, 8, 2e-4
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def settings_of(job: dict[str, Any]) -> list[str]:
    settings = {
        "model": {"name": job["model"], "quantize": "nf4" if job["nf4"] else "none", "dtype": job["dtype"]},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "data": {"train": job["rows"], "prompt": "{question}", "response": "{answer}"},
        "train": {"batch_size": BATCH, "lr": LR, "schedule": "constant", "warmup_steps": 0, "shuffle": False},
    }
    overrides = [f"{section}.{key}={value}" for section, keys in settings.items() for key, value in keys.items()]
    return [*overrides, f"output={job['output']}"]


def train_minitune(job: dict[str, Any]) -> list[tuple[float, float]]:
    """When each step ended, and its loss."""
    from minitune.config.reader import read_config
    from minitune.io.startup import paused_gc

    with paused_gc():  # as the command line does
        from minitune.runs.run import run

    steps = []
    config = read_config(None, [*settings_of(job), *job.get("settings", [])])
    run(config, on_step=lambda line: steps.append((time.time(), line["loss"])))
    return steps


def train_trl(job: dict[str, Any]) -> list[tuple[float, float]]:
    """It is handed the tokens and labels that minitune makes, so the losses can be compared step by step."""
    if job.get("unsloth"):
        from unsloth import FastLanguageModel  # it patches what is imported after it
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback, set_seed
    from trl import SFTConfig, SFTTrainer

    from minitune.hardware import DTYPES, tune_for_cpu

    if job.get("tuned"):
        tune_for_cpu()
    steps, dtype, on_cpu = [], DTYPES[job["dtype"]], not torch.cuda.is_available()

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                steps.append((time.time(), float(logs["loss"])))

    set_seed(0)
    adapter = {"r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
    if job.get("unsloth"):
        model, _ = FastLanguageModel.from_pretrained(job["model"], 2048, dtype, load_in_4bit=job["nf4"])
        model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=job["recompute"], **adapter)
    else:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        storage = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)} if job["nf4"] else {}
        model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, **storage)
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", **adapter), autocast_adapter_dtype=job["dtype"] == "fp16"
        )
    examples = json.loads(Path(job["tokens"]).read_text())
    settings = SFTConfig(
        output_dir=job["output"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=BATCH // job["micro_batch"],
        max_steps=len(examples) // BATCH,
        max_length=2048,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        gradient_checkpointing=job["recompute"],
        use_liger_kernel=job.get("liger", False),
        bf16=job["dtype"] == "bf16",
        fp16=job["dtype"] == "fp16",
        use_cpu=on_cpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    data = Dataset.from_list(examples)
    SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]).train()
    return steps


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    steps = (train_trl if "micro_batch" in job else train_minitune)(job)

    import torch

    from minitune.hardware import detect, peak_memory

    Path(sys.argv[1]).write_text(json.dumps({"steps": steps, "peak": peak_memory(torch.device(detect().kind))}))
