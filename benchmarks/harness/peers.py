"""The trainers that minitune is measured against.

They are handed the tokens and labels that minitune makes, so the losses can be compared step by step.
Each imports what it needs as it starts: Unsloth must come before transformers, and the plain loop has no TRL.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainers import (
    ALPHA,
    BATCH,
    IGNORED,
    LR,
    MAX_TOKENS,
    POST_TRAINING_LR,
    RANK,
    SAMPLES,
    TARGETS,
    Job,
    distinct_share,
    read_page,
)

ADAPTER = {"r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
MAX_LENGTH = 2048
OnStep = Callable[[float], None]  # gets the step's loss


def train_trl(job: Job, on_step: OnStep) -> None:
    """TRL's `SFTTrainer`: as it comes, with Liger's kernels, or on Unsloth's model."""
    if job.get("unsloth"):
        import unsloth  # noqa: F401
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, set_seed
    from trl import SFTConfig, SFTTrainer

    from minitune.allocator import tune_for_cpu

    if job.get("tuned"):
        tune_for_cpu()
    set_seed(0)
    model = _unsloth_model(job) if job.get("unsloth") else _peft_model(job)
    examples = json.loads(Path(job["tokens"]).read_text())
    has_sampling_setting = hasattr(SFTConfig, "train_sampling_strategy")  # Unsloth may need an older transformers
    options: dict[str, Any] = {"max_length": MAX_LENGTH}
    if has_sampling_setting:
        options["train_sampling_strategy"] = "sequential"
    if job.get("padding_free"):
        options |= {"padding_free": True, "max_length": None}
    settings = SFTConfig(
        **_common_settings(job),
        gradient_accumulation_steps=BATCH // job["micro_batch"],
        max_steps=len(examples) // BATCH,
        learning_rate=LR,
        use_liger_kernel=job.get("liger", False),
        **options,
    )
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    data = Dataset.from_list(examples)
    trainer = SFTTrainer(
        model, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[_clock(on_step)]
    )
    if not has_sampling_setting:
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    # Some releases cast a 4-bit model's adapters to bf16. fp16's loss scaler refuses that, and it slows most CPUs.
    if job["dtype"] != "bf16":
        for parameter in _trained(model):
            parameter.data = parameter.data.float()
    trainer.train()


def post_train_trl(job: Job, on_step: OnStep) -> None:
    """TRL's trainer for the job's objective, on the same rows."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

    from minitune.allocator import tune_for_cpu
    from minitune.hardware import DTYPES

    if job.get("tuned"):
        tune_for_cpu()
    set_seed(0)
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    size = job["batch_size"]
    options = _common_settings(job) | {"max_steps": len(rows) // size, "learning_rate": POST_TRAINING_LR}
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": AutoTokenizer.from_pretrained(job["model"])}
    parts |= {"model": _peft_model(job), "callbacks": [_clock(on_step)]}
    objective = job["objective"]
    options["gradient_accumulation_steps"] = size * (SAMPLES if objective == "grpo" else 1) // job["micro_batch"]
    sampling = {"shuffle_dataset": False, "max_completion_length": MAX_TOKENS, "cache_implementation": job.get("cache")}
    if objective == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**options, train_sampling_strategy="sequential"), **parts)
    elif objective == "reward":
        trainer = trl.RewardTrainer(args=trl.RewardConfig(**options, train_sampling_strategy="sequential"), **parts)
    elif objective == "grpo":
        if job.get("tools"):  # its limit is on a whole episode
            sampling |= {"max_completion_length": 4 * (64 + 48), "max_tool_calling_iterations": 3}
            parts["tools"] = [read_page]
        settings = trl.GRPOConfig(**options, **sampling, num_generations=SAMPLES)
        trainer = trl.GRPOTrainer(args=settings, reward_funcs=distinct_share, **parts)
    else:
        teacher = AutoModelForCausalLM.from_pretrained(job["teacher"], dtype=DTYPES[job["dtype"]])
        settings = trl.DistillationConfig(**options, **sampling, beta=1.0)
        trainer = trl.DistillationTrainer(args=settings, teacher_model=teacher, **parts)
    trainer.train()


def train_trl_on_images(job: Job, on_step: OnStep, on_start: Callable[[], None]) -> None:
    """With adapters on the text model alone, so the tower has no backward pass."""
    import trl
    from datasets import Dataset, Image
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

    from minitune.allocator import tune_for_cpu
    from minitune.hardware import DTYPES

    if job.get("tuned"):
        tune_for_cpu()
    set_seed(0)
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    data = Dataset.from_list(rows).cast_column("image", Image())
    sizes = {"size": {"longest_edge": job["image_side"]}}
    processor = AutoProcessor.from_pretrained(job["model"], **sizes)
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=DTYPES[job["dtype"]])
    lora = LoraConfig(**ADAPTER | {"target_modules": rf".*text_model.*\.({'|'.join(TARGETS)})"})
    model = get_peft_model(model, lora, autocast_adapter_dtype=job["dtype"] == "fp16")
    settings = trl.SFTConfig(
        **_common_settings(job),
        gradient_accumulation_steps=job["batch_size"] // job["micro_batch"],
        num_train_epochs=job["epochs"],
        learning_rate=POST_TRAINING_LR,
        max_length=None,
    )
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=data, processing_class=processor, callbacks=[_clock(on_step)]
    )
    on_start()
    trainer.train()


def _common_settings(job: Job) -> dict[str, Any]:
    return {
        "output_dir": job["output"],
        "per_device_train_batch_size": job["micro_batch"],
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "gradient_checkpointing": job["recompute"],
        "pad_to_multiple_of": None,  # on an H100 it would pad to a multiple of 128, for cuDNN, which is off
        "bf16": job["dtype"] == "bf16",
        "fp16": job["dtype"] == "fp16",
        "use_cpu": job["device"] == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def _clock(on_step: OnStep) -> Any:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        """Reports each step's end."""

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                on_step(float(logs["loss"]))

    return Clock()


def train_plain_loop(job: Job, on_step: OnStep) -> None:
    """transformers and PEFT alone, in the fastest loop that needs nothing else."""
    import torch

    device = torch.device(job["device"])
    is_fp16 = job["dtype"] == "fp16"

    model = _peft_model(job).train()
    _start_adapters_as_minitune_does(model)
    if job["recompute"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(_trained(model), lr=LR, weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2**10, enabled=is_fp16)

    examples = json.loads(Path(job["tokens"]).read_text())
    for start in range(0, len(examples), BATCH):
        step = examples[start : start + BATCH]
        supervised = sum(label != IGNORED for example in step for label in example["labels"][1:])
        batches = [step[first : first + job["micro_batch"]] for first in range(0, len(step), job["micro_batch"])]
        # The padding comes last, where no causal query sees it. With no mask, attention can use the flash kernel.
        tokens = [_padded(batch, "input_ids", 0).to(device) for batch in batches]
        labels = [_padded(batch, "labels", IGNORED).to(device) for batch in batches]

        total = torch.zeros((), device=device)
        for batch_tokens, batch_labels in zip(tokens, labels, strict=True):
            with torch.autocast(device.type, torch.float16, enabled=is_fp16):
                loss = model(batch_tokens, labels=batch_labels, num_items_in_batch=supervised, use_cache=False).loss
            scaler.scale(loss).backward()
            total += loss.detach()

        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        on_step(total.item())


def _peft_model(job: Job) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

    from minitune.hardware import DTYPES

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and every batch has another
    dtype = DTYPES[job["dtype"]]
    options: dict[str, Any] = {"dtype": dtype}
    if job["device"] != "cpu":  # straight to the device, with no whole copy in RAM
        options["device_map"] = {"": f"{job['device']}:0"}
    if job.get("padding_free"):
        options["attn_implementation"] = "flash_attention_2"
    if job["nf4"]:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    is_reward_model = job.get("objective") == "reward"
    if is_reward_model:
        model = AutoModelForSequenceClassification.from_pretrained(job["model"], num_labels=1, **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], **options)
    # Adapters in bf16 are faster than in fp32. In fp16 they could not be trained.
    lora = LoraConfig(task_type="SEQ_CLS" if is_reward_model else "CAUSAL_LM", **ADAPTER)
    return get_peft_model(model, lora, autocast_adapter_dtype=job["dtype"] == "fp16")


def _unsloth_model(job: Job) -> Any:
    from unsloth import FastLanguageModel

    from minitune.hardware import DTYPES

    model, _ = FastLanguageModel.from_pretrained(
        model_name=job["model"], max_seq_length=MAX_LENGTH, dtype=DTYPES[job["dtype"]], load_in_4bit=job["nf4"]
    )
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=job["recompute"], **ADAPTER)


def _start_adapters_as_minitune_does(model: Any) -> None:
    """Both draw A from one distribution. With the same draws, later steps' losses agree as the first one's does."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            bound = parameter.shape[1] ** -0.5
            parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))


def _trained(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _padded(examples: list[dict[str, list[int]]], column: str, padding: int) -> Any:
    import torch

    rows = [example[column] for example in examples]
    width = max(len(row) for row in rows)
    return torch.tensor([row + [padding] * (width - len(row)) for row in rows])
