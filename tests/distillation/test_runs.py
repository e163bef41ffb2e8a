"""Distillation runs: the teacher's phase, any layout, stopping, the plan, and what is refused."""

import json
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch

import minitune
from minitune.cli import main
from minitune.frozen.model import FrozenModel
from minitune.frozen.stored_states import StoredStates
from minitune.planner.planned_model import PlannedModel
from tests.distillation.test_gradient import MANUAL
from tests.preferences.test_runs import SGD, Killed, kill_before
from tests.support import newer, real, slow_but
from tests.support.jobs import ROWS, write_jsonl
from tests.support.tiny import TEMPLATE, write_model, write_tokenizer
from tests.training.test_ranks import METHODS, assert_agrees_with_one_rank

pytestmark = pytest.mark.usefixtures("quick_ranks")
ON_POLICY = ["distill.on_policy=true", "distill.max_tokens=5"]
KINDS = {
    "fixed": [],
    "on policy": ON_POLICY,
    "context": [f"distill.context={MANUAL}{{answer}}"],
    "itself": ["distill.teacher=null", f"distill.context={MANUAL}", *ON_POLICY],
}
LAYOUTS = {
    "each alone": ["train.micro_tokens=16"],
    "2 ranks": ["train.devices=2", "train.shard=none"],
    "sharded": ["train.devices=3", "train.shard=all"],
    "context parallel": ["train.devices=2", "train.context_parallel=2"],
}
CASES = [(kind, method, layout) for kind in KINDS for method in ("qlora", "full") for layout in LAYOUTS]
QUICK = [("itself", "full", "sharded")]


@pytest.mark.parametrize("case", slow_but(QUICK, CASES), ids="-".join)
def test_the_update_is_the_same_in_any_layout(job, taught, case):
    kind, method, layout = case
    assert_agrees_with_one_rank(job, [*taught, *KINDS[kind], METHODS[method], *SGD], LAYOUTS[layout], limit=1e-4)


@pytest.mark.parametrize("kind", slow_but(["fixed", "itself"], list(KINDS)))
def test_a_killed_run_resumes_bit_for_bit(job, taught, kind, monkeypatch):
    settings = [*taught, *KINDS[kind], "train.steps=6", "train.save_every=2", "model.dtype=bf16"]
    expected = job.train(*settings)
    history = job.metrics("loss"), job.metrics("eval_loss")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 6)
        job.exit_code("--restart", *settings)
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())
    assert (job.metrics("loss"), job.metrics("eval_loss")) == history and history[1][-1] < history[1][0]
    assert not (job.output / "teacher-states").exists()


@pytest.mark.parametrize("kind", ["fixed", "context"])
def test_stored_states_give_what_a_teacher_in_memory_gives(job, taught, kind):
    job.train(*taught, *KINDS[kind], "train.batch_size=10")
    trainer = minitune.Trainer(job.config, *taught, *KINDS[kind])
    assert job.metrics("loss")[0] == pytest.approx(trainer.forward_backward(trainer.encode(ROWS))["loss"], rel=1e-5)


def test_the_teacher_is_gone_before_the_student_is_loaded(job, taught, monkeypatch):
    weights, alive = [], []
    load_teacher, load_student = FrozenModel.load, PlannedModel.load

    def watched(frozen, ranks):
        load_teacher(frozen, ranks)
        weights.extend(weakref.ref(p) for p in frozen.model.parameters())

    def student(*arguments, **options):
        alive.extend(weight() for weight in weights)
        load_student(*arguments, **options)

    monkeypatch.setattr(FrozenModel, "load", watched)
    monkeypatch.setattr(PlannedModel, "load", student)
    job.train(*taught, *KINDS["context"])
    assert len(weights) > 20 and not [weight for weight in alive if weight is not None]


def test_the_store_survives_a_kill_and_damage_and_never_serves_another_teacher(job, teacher, monkeypatch, capsys):
    own = shutil.copytree(teacher, job.folder / "teacher")
    settings = ["train.objective=distill", f"distill.teacher={own}", "train.save_every=1"]
    monkeypatch.setattr("minitune.frozen.teacher.BLOCK_TOKENS", 80)
    expected = job.train(*settings)
    shutil.rmtree(job.output)

    added, add = [], StoredStates.add

    def counted(stored, examples, states):
        if len(added) == 2 and not killed:
            killed.append(True)
            raise Killed
        added.append(len(examples))
        add(stored, examples, states)

    killed = []
    monkeypatch.setattr(StoredStates, "add", counted)
    with pytest.raises(Killed):
        job.exit_code(*settings)
    assert job.exit_code(*settings, "train.max_time=0.001s") == 0 and sum(added) == len(ROWS)

    block = sorted(job.output.glob("teacher-states/*/*"))[0]
    block.write_bytes(block.read_bytes()[:-4] + b"oops")
    assert job.exit_code(*settings, "train.max_time=0.001s") == 0 and "is damaged" in capsys.readouterr().err

    before = (own / "model.safetensors").read_bytes()
    newer.rewrite(own, lambda tensors: {name: 1.5 * x for name, x in tensors.items()})
    assert "is not the teacher that the run" in job.refusal(capsys, *settings)
    (own / "model.safetensors").write_bytes(before)
    assert job.exit_code(*settings) == 0
    assert all(torch.allclose(tensor, expected[name], atol=1e-5) for name, tensor in job.saved().items())


def test_an_edited_cell_of_the_context_is_noticed(job, taught, capsys):
    settings = [*taught, "distill.context=About {topic}."]
    write_jsonl(job.data, [row | {"topic": "a"} for row in ROWS])
    assert job.exit_code(*settings, "train.max_time=0.001s") == 0
    write_jsonl(job.data, [row | {"topic": "b"} for row in ROWS])
    assert "data.train gives other tokens" in job.refusal(capsys, *settings)


def test_other_tokens_are_refused_before_any_weight_is_needed(job, capsys, tmp_path):
    other = write_model(tmp_path / "other")
    write_tokenizer(other, special=("<|end|>", "<|turn|>"))  # as many, with two ids swapped
    (other / "model.safetensors").unlink()
    message = job.refusal(capsys, "train.objective=distill", f"distill.teacher={other}")
    assert "has other tokens than the student" in message and "--file prompts.jsonl --to answers.jsonl" in message


def test_a_teacher_that_stops_otherwise_is_refused_on_policy(job, capsys, taught, tmp_path):
    assert "grow without end" in job.refusal(capsys, *taught, *ON_POLICY, "data.chat_template=none")
    (tmp_path / "same.jinja").write_text(TEMPLATE)
    assert job.exit_code(*taught, *ON_POLICY, f"data.chat_template={tmp_path / 'same.jinja'}") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["distill.teacher=./nowhere"], "distill.teacher: "),
        (["distill.context={topics}"], "distill.context has {topics}, which is no column"),
        (["distill.context=Hi", "data.chat_template=none"], "train.jsonl:1: distill.context is a system turn"),
        (["distill.context=Hi", "data.supervise=all"], "distill.context has no one place"),
        (["data.response=null"], "set distill.on_policy=true"),
        (["distill.teacher=null", "distill.quantize=nf4"], "Name a teacher"),
    ],
)
def test_mistakes_are_refused(job, taught, capsys, settings, message):
    assert message in job.refusal(capsys, *taught, *settings) and not job.output.exists()


def test_a_run_is_not_written_over_its_teacher_or_on_too_small_a_disk(job, taught, capsys, monkeypatch):
    job.train()
    assert "holds the teacher" in job.refusal(capsys, "--restart", *taught, f"distill.teacher={job.output}")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert "the teacher's states would take" in job.refusal(capsys, "--restart", *taught) and job.saved()


def plan(capsys, *settings):
    capsys.readouterr()
    assert main(["plan", "--json", *settings]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.unhurried
def test_the_plan_counts_both_phases_and_the_disk(job, taught, teacher, capsys):
    weights = (teacher / "model.safetensors").stat().st_size
    fixed = plan(capsys, "--config", str(job.config), *taught)
    assert fixed["teacher_peak_bytes"] > weights and fixed["at_peak"]["teacher's head"] == 330 * 72 * 4
    assert job.exit_code(*taught, "data.eval=null", "train.max_time=0.001s") == 0
    stored = sum(path.stat().st_size for path in job.output.glob("teacher-states/*/*"))
    assert fixed["teacher_disk_bytes"] / 2 == pytest.approx(stored, rel=0.02)  # the rows are held out too

    on_policy = plan(capsys, "--config", str(job.config), *taught, *ON_POLICY)
    assert (
        on_policy["at_peak"]["teacher"] > weights
        and on_policy["kv_cache_bytes"]
        and not on_policy["teacher_peak_bytes"]
    )
    itself = plan(capsys, "--config", str(job.config), *taught, *KINDS["itself"], "train.method=full")
    assert itself["at_peak"]["starting weights"] and itself["at_peak"]["teacher"]
    small = plan(capsys, "--config", str(job.config), *taught, f"train.memory={weights / 2**20}MiB")
    assert not small["fits"] and "distill.quantize=nf4" in small["advice"]


@pytest.mark.slow
@pytest.mark.unhurried
def test_a_27b_teacher_and_a_9b_student_fit_24_gb(capsys):
    models = f"model.name={real('newer/configs/Qwen3.5-9B')}", f"distill.teacher={real('newer/configs/Qwen3.5-27B')}"
    settings = ["--gpu=4090", *models, "train.objective=distill", "model.quantize=nf4", "distill.quantize=nf4"]
    found = plan(capsys, *settings)
    assert found["fits"] and found["offload"] == "none" and found["teacher_peak_bytes"] > 16 * 2**30
    assert not plan(capsys, *settings, *ON_POLICY, "train.offload=none")["fits"]
