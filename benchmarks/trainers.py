"""One timed run of one trainer, in a process of its own. harness/trials.py starts these.

    python benchmarks/trainers.py JOB.json MEASURED.json

Nothing is imported before the trainer asks for it, since the time to the first step counts imports.
"""

import json
import random
import sys
import time
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

RANK = 16
ALPHA = 32
BATCH = 8
LR = 2e-4
POST_TRAINING_LR = 1e-5
SAMPLES = 8  # for each of GRPO's prompts
MAX_TOKENS = 128
WORDS = ["river", "stone", "cloud", "field", "tower", "bridge", "forest", "harbour", "valley", "meadow"]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TARGETS += ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]  # Qwen3.5's
IGNORED = -100  # transformers' label for a token that is not supervised
Job = dict[str, Any]


class Recorder:
    """What has been measured. It is on the disk after every step, so a run that is cut short still tells something."""

    def __init__(self, path: Path, device: str) -> None:
        self.path = path
        self.device = device
        self.measured: dict[str, Any] = {"times": [], "losses": []}

    def step(self, loss: float) -> None:
        self.measured["times"].append(time.time())
        self.measured["losses"].append(loss)
        self.note()

    def note(self, **facts: Any) -> None:
        import torch

        from minitune.allocator import peak_memory

        self.measured |= facts | {"peak": peak_memory(torch.device(self.device))}
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.measured))
        draft.replace(self.path)


def distinct_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """GRPO's reward. It costs nothing, and is hardly ever the same for two answers."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def read_page(page: int) -> str:
    """Reads a page, which names the next.

    Args:
        page: Its number.
    """
    words = " ".join(random.choices(WORDS, k=12))
    pages_left = page // 100 - 1
    return f"{words}. Go to page {100 * pages_left + random.randrange(100)}." if pages_left > 0 else f"{words}."


def settings_of(job: Job) -> list[str]:
    settings: dict[str, dict[str, Any]] = {
        "model": {"name": job["model"], "quantize": "nf4" if job["nf4"] else "none", "dtype": job["dtype"]},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "data": {"train": job["rows"], "prompt": "{question}", "response": "{answer}"},
        "train": {"batch_size": BATCH, "lr": LR, "schedule": "constant", "warmup_steps": 0, "shuffle": False},
    }
    if "objective" in job:
        settings["data"] = {"train": job["rows"]}
        settings["train"] |= {"objective": job["objective"], "lr": POST_TRAINING_LR, "batch_size": job["batch_size"]}
    if job.get("objective") == "grpo":
        settings["grpo"] = {"rewards": f"{__file__}:distinct_share", "samples": SAMPLES, "max_tokens": MAX_TOKENS}
    if job.get("tools"):
        settings["grpo"] |= {
            "tools": f"{__file__}:read_page",
            "max_turns": 4,
            "max_tokens": 64,
            "max_result_tokens": 48,
        }
    if "image_tokens" in job:
        settings["data"]["max_image_tokens"] = job["image_tokens"]
        settings["train"]["epochs"] = job["epochs"]
    if job.get("objective") == "distill":
        settings["distill"] = {"teacher": job["teacher"], "on_policy": True, "max_tokens": MAX_TOKENS}
    overrides = [f"{section}.{key}={value}" for section, keys in settings.items() for key, value in keys.items()]
    return [*overrides, f"train.device={job.get('device', 'auto')}", f"output={job['output']}"]


def train_minitune(job: Job, recorder: Recorder) -> None:
    """The step numbered `job["profile"]`, if there is one, runs under the profiler."""
    from minitune.config.reader import read_config
    from minitune.io.process import paused_gc

    with paused_gc():  # as the command line does
        from minitune.run import loop
    from harness.step_profile import StepProfile

    prepare = loop.prepare
    profile = None

    def prepare_and_note_the_plan(*arguments: Any) -> Any:
        prepared = prepare(*arguments)
        plan, model = prepared.planned.plan, prepared.planned.model
        recorder.note(planned=plan.peak_bytes, settings=f"{plan.layout.describe(model.spec.layers)}; {model.backend}")
        if "image_tokens" in job:
            recorder.note(began=time.time())
        return prepared

    def on_step(line: dict[str, Any]) -> None:
        nonlocal profile
        recorder.step(line["loss"])
        try:
            if line["step"] + 1 == job.get("profile"):
                profile = StepProfile(on_gpu=job["device"] == "cuda")
            elif line["step"] == job.get("profile") and profile:
                recorder.note(profile=profile.finish())
        except Exception:  # a profiler that does not work must not cost the run
            recorder.note(profile_error=traceback.format_exc())

    loop.prepare = prepare_and_note_the_plan
    loop.run(read_config(None, [*settings_of(job), *job.get("settings", [])]), on_step=on_step)


def train_peer(job: Job, recorder: Recorder) -> None:
    from harness import peers

    import minitune  # noqa: F401

    # Now that minitune is found, the checkout leaves the path. Where the package `kernels` is not installed,
    # transformers would take our folder of that name for it.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    if "image_tokens" in job:
        peers.train_trl_on_images(job, recorder.step, lambda: recorder.note(began=time.time()))
        return
    train = peers.train_plain_loop if job.get("plain_loop") else peers.train_trl
    if "objective" in job:
        train = peers.post_train_trl
    train(job, recorder.step)


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    recorder = Recorder(Path(sys.argv[2]), job["device"])
    train = train_peer if "micro_batch" in job else train_minitune
    train(job, recorder)
    recorder.note()  # saving may have raised the peak


if __name__ == "__main__":
    main()
