"""Several ranks, over gloo, against one."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from minitune import Objective, RunError, UserError
from minitune.config.reader import read_config
from minitune.data.packing import Packing, pack
from minitune.distributed.launch import on_every_rank
from minitune.run.fork import Fork
from minitune.run.loop import run, run_rank
from minitune.training.objective import next_token_loss
from tests.support import ROOT, assert_all_close
from tests.support.allocator import run_peaks
from tests.support.checkpoints import save_in_4_bits
from tests.support.families import ONE_OF_EACH, VARIANTS
from tests.support.jobs import ROWS, write_jsonl
from tests.support.tiny import random_examples, write_model

pytestmark = pytest.mark.usefixtures("quick_ranks")
SLOW = pytest.mark.slow
METHODS = {"lora": "train.method=lora", "qlora": "model.quantize=nf4", "full": "train.method=full"}
# AdamW divides by the gradient's size, so it would hide a wrong factor and magnify rounding. So would clipping.
SGD = "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=null"
LOGGED = "loss", "balance_loss", "grad_norm", "eval_loss", "tokens", "supervised_tokens"


def outcome(job):
    return job.saved() | {key: torch.tensor(job.metrics(key), dtype=torch.float64) for key in LOGGED}


def assert_agrees_with_one_rank(job, settings, layout, limit=2e-5):
    job.train(*settings)
    expected = outcome(job)
    job.train(*settings, *layout)
    assert_all_close(outcome(job), expected, limit)


QUICK = {(2, "none", "qlora", True), (2, "all", "lora", False), (3, "all", "full", True)}
CASES = [(n, shard, m, e) for n in (1, 2, 3, 4) for shard in ("none", "all") for m in METHODS for e in (False, True)]


@pytest.mark.parametrize(
    ("ranks", "shard", "method", "experts"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES if case[:2] != (1, "none")],
)
def test_any_number_of_ranks_agrees_with_one(job, ranks, shard, method, experts, tmp_path):
    """The last step has 2 examples, so some ranks have none. Each rank routes to its own few of the 12 experts."""
    model = [f"model.name={write_model(tmp_path / 'base', VARIANTS['v3, balanced'])}"] if experts else []
    layout = f"train.devices={ranks}", f"train.shard={shard}", "train.micro_tokens=80"
    assert_agrees_with_one_rank(job, [*model, METHODS[method], *SGD], layout)


@pytest.mark.unhurried
@pytest.mark.parametrize("method", ["qlora", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", [pytest.param(x, marks=[pytest.mark.slow] * (x != "mistral")) for x in ONE_OF_EACH])
def test_every_family_shards_with_every_shortcut_on(job, variant, method, tmp_path):
    settings = f"model.name={write_model(tmp_path / 'base', VARIANTS[variant])}", METHODS[method], *SGD
    settings += "train.kernels=plain", f"data.system={'Be brief. ' * 5}"
    assert_agrees_with_one_rank(
        job, settings, ["train.devices=2", "train.shard=all", "train.offload=activations", "train.kernels=auto"]
    )
    assert sum(job.metrics("computed_tokens")) < sum(job.metrics("tokens"))


@pytest.mark.parametrize(
    ("settings", "layout", "limit"),
    [
        (["lora.rank=1", "train.max_grad_norm=0.01", "train.lr=5"], ["train.recompute=all"], 2e-5),
        pytest.param(
            ["model.quantize=nf4", "lora.targets=down_proj", "train.samples=2"], ["train.offload=all"], 2e-5, marks=SLOW
        ),
        (["lora.also_train=[embed_tokens, lm_head, input_layernorm]"], ["train.kernels=plain"], 2e-5),
        (
            ["train.kernels=plain", "model.add_tokens=follows", f"data.system={'Hush. ' * 9}", "train.steps=2"],
            ["train.kernels=auto", "train.offload=activations"],
            2e-5,
        ),
        pytest.param(["train.method=full", "model.dtype=bf16", "train.lr=0.01"], [], 2e-2, marks=SLOW),
        pytest.param(["model.quantize=nf4", "model.dtype=fp16"], [], 1e-2, marks=SLOW),
        pytest.param(["train.optimizer=adamw", "train.lr=0.01"], [], 1e-3, marks=SLOW),
        pytest.param(["train.optimizer=adamw8bit", "train.lr=0.01"], ["train.offload=all"], 2e-3, marks=SLOW),
    ],
    ids=["rank 1, clipped", "offloaded", "also_train", "every shortcut", "bf16", "fp16", "adamw", "adamw8bit"],
)
def test_other_settings_under_fsdp(job, settings, layout, limit):
    assert_agrees_with_one_rank(job, [*SGD, *settings], ["train.devices=2", "train.shard=all", *layout], limit)


@pytest.mark.parametrize("shard", ["none", "all"])
def test_3_examples_and_1_held_out_finish_on_4_ranks(job, shard):
    settings = (f"data.{key}={{path: {job.data}, limit: {n}}}" for key, n in (("train", 3), ("eval", 1)))
    assert_agrees_with_one_rank(job, [*settings, *SGD], ["train.devices=4", f"train.shard={shard}"])


def test_a_4_bit_checkpoint_with_plain_scales_and_an_adapter_to_start_from(job, tiny, tmp_path):
    base = f"model.name={save_in_4_bits(tiny, tmp_path / 'packed', llm_int8_skip_modules=['lm_head', 'o_proj'])}"
    job.train(base, "lora.also_train=[k_proj, input_layernorm]", "model.add_tokens=follows")
    start = f"model.adapter={shutil.copytree(job.output / 'adapter', tmp_path / 'start')}"
    assert_agrees_with_one_rank(job, [base, start, *SGD], ["train.devices=3", "train.shard=all"])


def test_work_is_dealt_by_tokens():
    examples = random_examples((90, 50, 40, 30, 30, 30, 2, 2, 2))
    hands = [pack(examples, Packing(64), rank, 3) for rank in range(3)]
    owned = [{owner for batch in hand for owner in batch.owners.tolist()} for hand in hands]
    assert sorted(i for some in owned for i in some) == list(range(9)) and len({*map(len, hands)}) == 1
    loads = [sum(len(examples[i]) for i in some) for some in owned]
    assert max(loads) - min(loads) <= 30


@pytest.mark.slow
def test_no_rank_ever_holds_the_whole_model(job, tmp_path):
    """From the first tensor read to the last one saved."""
    shape = {"num_hidden_layers": 16, "hidden_size": 192, "intermediate_size": 512}
    settings = f"model.name={write_model(tmp_path / 'base', **shape)}", "train.devices=4", "train.shard=all"
    config = read_config(job.config, [*settings, "train.recompute=all", "train.steps=1", "data.eval=null"])
    peak = max(on_every_rank(config.train, partial(run_peaks, config)))
    assert 0.25 < peak / (tmp_path / "base" / "model.safetensors").stat().st_size < 0.6


def signalled_in_the_second_pass(number, rank, model, batch):
    model.passes = getattr(model, "passes", 0) + model.training
    if number and model.passes == 2 and model.training and dist.get_rank() == rank:
        os.kill(os.getpid(), number)
    return next_token_loss(model, batch)


def run_with(job, loss, *settings):
    return run(read_config(job.config, settings), True, Fork(Objective(loss)))


def resume_with_no_signal(job, *settings):
    run(read_config(job.config, settings), False, Fork(Objective(partial(signalled_in_the_second_pass, None, None))))


@pytest.mark.parametrize(
    "settings",
    [
        ["model.quantize=nf4", "train.shard=all", "model.add_tokens=follows", "train.samples=1"],
        pytest.param(
            ["train.method=full", "train.offload=all", "train.optimizer=adamw8bit", "model.dtype=bf16"], marks=SLOW
        ),
        pytest.param(["train.shard=none"], marks=SLOW),
    ],
    ids=["qlora", "full", "not sharded"],
)
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_bit_for_bit(job, settings):
    settings = *settings, "train.devices=2", "lora.dropout=0.2", "train.steps=4", "train.eval_every=2"
    job.train(*settings)
    expected = outcome(job)
    with pytest.raises(KeyboardInterrupt):
        run_with(job, partial(signalled_in_the_second_pass, signal.SIGTERM, 1), *settings)
    assert job.metrics("step")[-1] == 2
    resume_with_no_signal(job, *settings)
    assert_all_close(outcome(job), expected, 0)


@pytest.mark.parametrize(
    "settings", [pytest.param(["train.method=full"], marks=SLOW), ["train.optimizer=adamw8bit"]], ids=["full", "8-bit"]
)
def test_killed_on_3_ranks_and_finished_on_1(job, settings, capsys):
    settings = *settings, "train.lr=0.001"
    job.train(*settings)
    expected, layout = outcome(job), ("train.devices=3", "train.shard=all", "train.save_every=1")
    with pytest.raises(RunError, match="rank 2 was killed by SIGKILL"):
        run_with(job, partial(signalled_in_the_second_pass, signal.SIGKILL, 2), *settings, *layout)
    resume_with_no_signal(job, *settings)
    assert "Resuming after step 1" in capsys.readouterr().err
    assert_all_close(outcome(job), expected, 2e-3)


def fails_on_rank_1(error, model, batch):
    if dist.get_rank() == 1:
        raise error
    return next_token_loss(model, batch)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("a bug"), "^rank 1 failed: ValueError: a bug"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried"), "^CUDA out of memory. .*train.micro_tokens"),
    ],
)
def test_a_failure_on_one_rank_ends_all_with_one_message(job, error, message):
    with pytest.raises(RunError, match=message):
        run_with(job, partial(fails_on_rank_1, error), "train.devices=3", "train.shard=all")


def test_bad_input_and_divergence_read_as_on_one_rank(job, capsys):
    assert "is not finite" in job.refusal(capsys, "train.devices=2", *SGD, "train.lr=1e30", "train.shard=all", code=1)
    write_jsonl(job.data, [*ROWS, {"question": "no answer"}])
    assert job.refusal(capsys, "train.devices=2") == job.refusal(capsys)


def test_more_devices_than_there_are_and_fewer(job, monkeypatch, capsys):
    monkeypatch.setattr("minitune.distributed.launch.device_kind", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert on_every_rank(read_config(job.config).train, lambda ranks: ranks.world_size) == 1
    assert capsys.readouterr().err == "2 GPUs are visible, and one is used. Set train.devices=all to use them all.\n"
    with pytest.raises(UserError, match=r"train\.devices is 3, and PyTorch sees 2"):
        on_every_rank(read_config(job.config, ["train.devices=3"]).train, print)


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], **{"cwd": ROOT} | pipes | options)


def two_nodes(job, *settings):
    """The second has a folder and a cache of its own, as on machines that share no disk."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    nodes = []
    for node, folder in enumerate([job.folder, job.folder / "elsewhere"]):
        folder.mkdir(exist_ok=True)
        environment = os.environ | {"MINITUNE_CACHE": "cache", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = *torchrun, f"--node-rank={node}", ROOT / "train.py", "--config", job.config, "output=run", *settings
        nodes.append(start(*command, env=environment, cwd=folder))
    try:
        return [(node.communicate(timeout=120)[0], node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_two_torchrun_nodes_resume_one_ranks_run_and_agree(job):
    settings = "model.quantize=nf4", *SGD
    job.train(*settings)
    expected = outcome(job)
    assert job.exit_code(*settings, "train.max_time=0.000001s", "--restart") == 0
    (first, code), (second, other_code) = two_nodes(job, *settings, "train.shard=all")
    assert (code, other_code) == (0, 0) and "2 ranks" in first and "Saved" not in second, first + second
    assert_all_close(outcome(job), expected, 2e-5)
    assert not (job.folder / "elsewhere" / "run").exists()


@pytest.mark.parametrize("fault", ["missing", "different"])
@pytest.mark.slow
def test_a_failure_on_one_node_ends_both_with_one_message(job, fault):
    (job.folder / "elsewhere").mkdir()
    if fault == "different":
        write_jsonl(job.folder / "elsewhere" / "train.jsonl", ROWS[::-1])
    (first, code), (second, other_code) = two_nodes(job, "data.train=train.jsonl")
    messages = [line for line in (first + second).splitlines() if line.startswith("error: ")]
    assert code and other_code and len(messages) == 1, first + second
    assert ("train.jsonl" if fault == "missing" else "rank 1 reads other contents") in messages[0]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_command_reaches_every_rank(job, number):
    settings = "train.steps=100000", "train.devices=2", "train.shard=all"
    command = start("train.py", "--config", job.config, *settings, start_new_session=True)
    try:
        while command.poll() is None and not ((job.output / "metrics.jsonl").exists() and job.metrics("loss")):
            time.sleep(0.1)
        (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)  # Ctrl-C goes to the whole group
        said = command.communicate(timeout=60)[0]  # returns once no rank holds the pipe
    finally:
        command.kill()
    assert "Traceback" not in said and command.returncode == (130 if number == signal.SIGINT else -number)
    if number == signal.SIGINT:
        (state,) = job.output.glob("checkpoints/*/state.json")
        assert json.loads(state.read_text())["step"] == job.metrics("step")[-1] and said.count("Stopped and") == 1


def copy_as_cuda_does(targets, sources, non_blocking=False):
    """Its kernel for a list of 16-bit tensors goes through fp32, and gives every NaN one pattern of bits."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
        if target.is_floating_point() and target.itemsize == 2:
            target.masked_fill_(target.isnan(), torch.nan)


def run_with_cudas_copy(config, ranks):
    with patch.object(torch, "_foreach_copy_", side_effect=copy_as_cuda_does) as copy:
        run_rank(config, True, Fork(), ranks)
    assert copy.called


def test_cudas_copy_keeps_the_4_bit_weights_of_a_block_with_no_adapter(job):
    settings = [METHODS["qlora"], "model.dtype=bf16", "lora.targets=[layers.0.self_attn.q_proj]", *SGD]
    settings += ["train.devices=2", "train.shard=all"]
    job.train(*settings)
    expected = outcome(job)
    config = read_config(job.config, settings)
    on_every_rank(config.train, partial(run_with_cudas_copy, config))
    assert_all_close(outcome(job), expected, 0)
