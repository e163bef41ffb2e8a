"""What TRL, PEFT, Unsloth and Axolotl call our settings.

Their names are never accepted, since few mean exactly what ours do. They lead to an error that says what to write.
docs/coming-from.md shows these tables, and a test keeps the two equal.
"""

import re

QLORA = "`model.quantize=nf4`, with `train.method=lora`"

# Their keys, with spaces between -> ours.
KEYS = {
    # The model.
    "base_model model_name model_name_or_path": "`model.name`",
    "model_revision revision_of_model": "`model.revision`",
    "load_in_4bit quantization_config quantization_bit": "`model.quantize=nf4`",
    "bnb_4bit_quant_type bnb_4bit_use_double_quant use_bnb_nested_quant": "nothing more than `model.quantize=nf4`",
    "load_in_8bit": "`model.quantize=nf4`, or `none`: there are no 8-bit integer weights",
    "bf16 fp16 torch_dtype bnb_4bit_compute_dtype": "`model.dtype`, which is `auto`, `bf16`, `fp16` or `fp32`",
    "tokens added_tokens special_tokens": "`model.add_tokens`",
    "attn_implementation flash_attention xformers_attention sdp_attention use_liger_kernel use_liger": (
        "nothing: `train.kernels=auto` takes the fast paths that work on the GPU"
    ),
    "trust_remote_code model_type tokenizer_type": "nothing: config.json names the family, and no remote code runs",
    # LoRA.
    "adapter": "`train.method=lora`, and for QLoRA `model.quantize=nf4` too. `model.adapter` is one to start from",
    "use_peft full_finetuning finetuning_type": "`train.method`, which is `lora` or `full`",
    "lora_model_dir adapter_name_or_path": "`model.adapter`",
    "r lora_r lora_rank": "`lora.rank`",
    "lora_alpha": "`lora.alpha`",
    "lora_dropout": "`lora.dropout`",
    "target_modules lora_target_modules": "`lora.targets`",
    "lora_target_linear": "`lora.targets=all`, the default",
    "modules_to_save lora_modules_to_save": "`lora.also_train`",
    "use_rslora peft_use_rslora": "`lora.rslora`",
    "use_dora peft_use_dora": "`lora.dora`",
    # The data.
    "datasets dataset dataset_name train_dataset": "`data.train`",
    "dataset_config dataset_train_split dataset_test_split": "a source's `subset` and `split`, in `data.train`",
    "val_set_size test_datasets eval_dataset": "`data.eval`, which is a fraction or a source",
    "dataset_text_field": "`data.text={COLUMN}`",
    "field_messages": "`data.messages`",
    "formatting_func": "`data.prompt` and `data.response`, or `data.text`",
    "max_seq_length sequence_len cutoff_len": "`data.max_length`",
    "chat_template_path chat_template_jinja": "`data.chat_template`, which names a `.jinja` file",
    "chat_template_kwargs": "`data.template_vars`",
    "assistant_only_loss completion_only_loss train_on_responses_only train_on_inputs": (
        "`data.supervise`: `answers`, the default, leaves prompts out of the loss, and `all` takes them in"
    ),
    "packing sample_packing eval_packing eval_sample_packing padding_free pad_to_sequence_len group_by_length": (
        "nothing: examples are always packed, and never see each other. `train.batch_size` counts examples, not packs"
    ),
    "dataset_num_proc dataset_processes dataloader_num_workers dataset_prepared_path": (
        "nothing: data is tokenised once, into a cache"
    ),
    # Training.
    "gradient_accumulation_steps per_device_train_batch_size micro_batch_size": (
        "`train.batch_size`, which counts all of a step's examples: the batch of one device x the accumulation steps "
        "x the devices. GRPO's counts prompts, so divide that by `num_generations`. "
        "`train.micro_tokens` bounds one pass"
    ),
    "per_device_eval_batch_size eval_batch_size": "nothing: `train.micro_tokens` bounds evaluation too",
    "gradient_checkpointing use_gradient_checkpointing gradient_checkpointing_kwargs": (
        "`train.recompute=all`. The default, `auto`, recomputes only what it must to fit"
    ),
    "activation_offloading": "`train.offload=activations`",
    "learning_rate": "`train.lr`",
    "num_train_epochs num_epochs": "`train.epochs`",
    "max_steps": "`train.steps`",
    "lr_scheduler_type lr_scheduler": "`train.schedule`",
    "optim": "`train.optimizer`",
    "random_state data_seed": "`train.seed`",
    "torch_compile": "`train.compile`",
    "context_parallel_size sequence_parallel_degree cp_size": "`train.context_parallel`",
    "fsdp fsdp_config deepspeed": "`train.devices`, with `train.shard` and `train.offload`",
    "router_aux_loss_coef": (
        "nothing: the balance loss is on only if config.json has `output_router_logits`. "
        "TRL adds it wherever its weight is not 0"
    ),
    # Post-training.
    "rl stage": "`train.objective`",
    "dpo_beta rl_beta pref_beta orpo_alpha": "`preference.beta`",
    "loss_type pref_loss": "`train.objective`, and then `preference.loss` or `grpo.loss`",
    "rpo_alpha cpo_alpha pref_ftx loss_weights": "`preference.sft_weight`",
    "simpo_gamma": "`preference.margin`",
    "desirable_weight undesirable_weight": "`preference.good_weight` and `preference.bad_weight`",
    "ref_model precompute_ref_log_probs": "nothing: the reference is the model as the run began",
    "reward_funcs": "`grpo.rewards`",
    "num_generations": "`grpo.samples`",
    "max_completion_length": "`grpo.max_tokens`, or `distill.max_tokens`",
    "mask_truncated_completions": "`grpo.mask_truncated`",
    "num_iterations": "`grpo.updates`",
    "importance_sampling_level": "`grpo.loss=gspo`",
    "environment_factory": "`grpo.environment`",
    "max_tool_calling_iterations": "`grpo.max_turns`, which counts the last answer too",
    "teacher_model teacher_model_name_or_path": "`distill.teacher`, with `train.objective=distill`",
    "lmbda": "`distill.on_policy`, which is true or false",
    "use_vllm vllm_mode fast_inference": "nothing: the model that is trained does the sampling",
    # What happens between steps.
    "output_dir": "`output`",
    "overwrite_output_dir": "the flag `--restart`",
    "resume_from_checkpoint auto_resume_from_checkpoints": "nothing: the same command resumes a stopped run",
    "save_steps save_strategy saves_per_epoch": "`train.save_every`",
    "eval_steps eval_strategy evaluation_strategy evals_per_epoch": "`train.eval_every`",
    "save_total_limit": "`train.keep`",
    "load_best_model_at_end metric_for_best_model greater_is_better": "`eval.best`",
    "early_stopping_patience early_stopping_steps": "`eval.patience`",
    "predict_with_generate compute_metrics": "`eval.metrics`",
    "logging_steps": "nothing: every step is in `metrics.jsonl`",
    "wandb_project use_wandb use_tensorboard": "`train.report_to`",
}

# One of our keys -> a pattern for their values of it -> ours.
VALUES = {
    "train.method": {
        "qlora": QLORA,
        "dora": "`lora.dora=true`, with `train.method=lora`",
        "rslora": "`lora.rslora=true`, with `train.method=lora`",
    },
    "model.quantize": {".*4.?bit.*": "`model.quantize=nf4`"},
    "model.dtype": {"bfloat16": "`model.dtype=bf16`", "float16": "`model.dtype=fp16`", "float32": "`model.dtype=fp32`"},
    "train.optimizer": {".*adam.*8bit": "`train.optimizer=adamw8bit`", ".*adamw_.*": "`train.optimizer=adamw`"},
    "train.schedule": {"constant_with_warmup": "`train.schedule=constant`, which has the warm-up too"},
    "train.recompute": {"true|unsloth": "`train.recompute=all`", "false": "`train.recompute=none`"},
}


def our_key(name: str) -> str | None:
    """What to write for another trainer's key, if it is one."""
    name = name.lower().replace("-", "_")
    for theirs, ours in KEYS.items():
        if name in theirs.split():
            return _as_advice(ours)
    return None


def our_value(key: str, value: str) -> str | None:
    """What to write for another trainer's value of one of our keys, if it is one."""
    for theirs, ours in VALUES.get(key, {}).items():
        if re.fullmatch(theirs, value[:100].lower().removeprefix("torch.")):
            return _as_advice(ours)
    return None


def _as_advice(ours: str) -> str:
    return f"In minitune, that is {ours.replace('`', '')}."
