"""A step of distillation, against whole logits in transformers, one sequence at a time."""

import pytest
import torch

import minitune
from minitune.frozen import prefix_reader
from tests.ops.test_divergence import by_definition
from tests.support import assert_all_close, newer, reference, slow_but
from tests.support.jobs import ROWS
from tests.support.tiny import load_model, write_model

MANUAL = "You count. One and two is three, and Paris is the number one answer. " * 3
FULL = "train.method=full"
UNMAPPED = "data.prompt=null", "data.response=null"


def step(job, rows, *settings):
    """The trainer, the examples that it trained on, and the loss with every gradient."""
    trainer = minitune.Trainer(job.config, "train.objective=distill", *settings)
    examples = trainer.encode(rows)
    trained = []
    with_states = trainer.planned.frozen.teacher.with_states
    trainer.planned.frozen.teacher.with_states = lambda own, policy: trained.extend(own) or with_states(own, policy)
    found = {"loss": torch.tensor(trainer.forward_backward(examples)["loss"])}
    return trainer, trained, found | {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}


def in_transformers(student, teacher, pairs, kind="forward_kl", temperature=1.0, vocab=None):
    """`pairs` are each branch as the student reads it, and as the teacher does."""

    def logits(model, branch):
        every = model(torch.from_numpy(branch.tokens).long()[None]).logits[0, :-1, :vocab]
        return every[torch.from_numpy(branch.supervised[1:])].double() / temperature

    losses = [by_definition(logits(student, own), logits(teacher, theirs).detach(), kind) for own, theirs in pairs]
    loss = torch.cat(losses).mean()
    loss.backward()
    return {"loss": loss} | {
        reference.our_name(name): p.grad for name, p in student.named_parameters() if p.requires_grad
    }


def alike(examples):
    return [(branch, branch) for example in examples for branch in example.branches]


WAYS = {
    "forward": ("forward_kl", []),
    "on policy": ("reverse_kl", ["distill.on_policy=true", "distill.max_tokens=6"]),
    "jsd": ("jsd", ["distill.loss=jsd", "train.micro_tokens=32"]),
    "plain": ("reverse_kl", ["distill.loss=reverse_kl", "train.kernels=plain"]),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_loss(job, tiny, teacher, way):
    kind, settings = WAYS[way]
    _, examples, found = step(job, ROWS, f"distill.teacher={teacher}", FULL, "distill.temperature=1.7", *settings)
    expected = in_transformers(reference.load(tiny), reference.load(teacher), alike(examples), kind, 1.7)
    assert_all_close(found, expected, 2e-5)


@pytest.mark.slow
@pytest.mark.interpreter
def test_with_the_kernel(job, tiny, teacher):
    _, examples, found = step(job, ROWS[:2], f"distill.teacher={teacher}", FULL, "train.kernels=triton")
    assert_all_close(found, in_transformers(reference.load(tiny), reference.load(teacher), alike(examples)), 2e-5)


def test_a_capped_teacher_of_another_family_and_padding(job, tiny, tmp_path):
    teacher = newer.write(tmp_path / "gemma", newer.GEMMA4 | {"vocab_size": 400})
    trainer, examples, found = step(job, ROWS, f"distill.teacher={teacher}", FULL)
    n_tokens = len(trainer.planned.source.tokenizer.vocabulary)
    expected = in_transformers(reference.load(tiny), newer.load(teacher), alike(examples), vocab=n_tokens)
    assert n_tokens < 330
    assert_all_close(found, expected, 2e-5)


def test_a_run_in_nf4_with_new_tokens_teaches_a_student_that_has_them_too(job, tiny, teacher):
    added = "model.add_tokens=[follows]"
    job.train(f"model.name={teacher}", "model.quantize=nf4", added)
    trainer, examples, found = step(job, ROWS, f"distill.teacher={job.output}", added, "lora.targets=[q_proj]")
    trainer.save(job.folder / "student")
    student = reference.with_adapter(reference.load(tiny), job.folder / "student" / "adapter")
    theirs = reference.with_adapter(
        reference.base_of(load_model(teacher, method="qlora"), teacher), job.output / "adapter"
    )
    expected = in_transformers(student, theirs, alike(examples))
    rows = {"head_rows.rows": "lm_head", "embedding_rows.rows": "model.embed_tokens"}
    expected |= {ours: expected[f"{name}.token_adapter.trainable_tokens_delta.default"] for ours, name in rows.items()}
    compared = [name for name in found if not name.endswith(".A")]  # whose gradient is zero while B is
    assert_all_close({name: found[name] for name in compared}, {name: expected[name] for name in compared}, 2e-5)


def test_a_weight_of_2_is_the_row_twice(job, teacher):
    rows = [row | {"w": 1 + (i == 0)} for i, row in enumerate(ROWS[:3])]
    weighted = step(job, rows, f"distill.teacher={teacher}", FULL, "data.weight=w")[2]
    assert_all_close(weighted, step(job, [ROWS[0], *ROWS[:3]], f"distill.teacher={teacher}", FULL)[2], 2e-5)


# A context that only the teacher reads.

CHATS = [
    {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}] * 2, "topic": "a"},
    {"prompt": "What follows 1? " * 3, "completion": "number 2.", "system": "Hush.", "topic": "b"},
    {"prompt": "And then?", "completion": "Three.", "topic": "c"},
]


def with_system(trainer, rows, context):
    """The same rows, with the context written into them."""
    written = []
    for row in rows:
        system = context.replace("{topic}", row["topic"]) + ("\n\n" + row["system"] if "system" in row else "")
        written.append(row | {"system": system})
    return list(zip(trainer.encode(rows), trainer.encode(written), strict=True))


FAMILIES = [None, *newer.ONE_OF_EACH]


@pytest.mark.parametrize("family", slow_but([None, "qwen3.5-moe", "phi-4-mini"], FAMILIES))
def test_the_teacher_reads_the_context_and_then_the_same_answers(job, tiny, teacher, family, tmp_path, monkeypatch):
    monkeypatch.setattr("minitune.frozen.teacher.PASS_TOKENS", 24)
    monkeypatch.setattr(prefix_reader, "SLOTS", 2)
    if family:
        teacher = newer.write(tmp_path / "teacher", newer.VARIANTS[family])
    context = "Paris {topic}" if family == "phi-4-mini" else MANUAL + "{topic}"  # only some are past its 44 tokens
    settings = f"distill.teacher={teacher}", f"distill.context={context}", FULL, *UNMAPPED
    trainer, _, found = step(job, CHATS, *settings)
    pairs = with_system(trainer, CHATS, context)
    assert_all_close(found, in_transformers(reference.load(tiny), newer.load(teacher), pairs), 3e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_model_teaches_itself_as_it_began_and_reads_its_manual_once(job, tiny, method, monkeypatch):
    settings = f"distill.context={MANUAL}", f"train.method={method}", *UNMAPPED
    trainer, examples, _ = step(job, CHATS[::2], *settings)
    trainer.optim_step(0.01)
    trainer.save(job.folder / "now")

    passes = []
    embed = minitune.Decoder.embed
    monkeypatch.setattr(minitune.Decoder, "embed", lambda model, ids: passes.append(len(ids)) or embed(model, ids))
    loss = trainer.forward_backward(examples[:2])["loss"]
    assert sum(passes) < 2 * sum(map(len, examples[:2])) + 32

    if method == "full":
        student = reference.load(job.folder / "now" / "model")
    else:
        student = reference.with_adapter(reference.load(tiny), job.folder / "now" / "adapter")
    expected = in_transformers(student, reference.load(tiny), with_system(trainer, CHATS[::2], MANUAL))
    assert loss == pytest.approx(expected["loss"].item(), rel=2e-5)


def test_trls_own_loss(job, tiny, tmp_path):
    trl = pytest.importorskip("trl.trainer.distillation_trainer")
    folder = write_model(tmp_path / "teacher", hidden_size=72)
    for kind, beta in {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}.items():
        settings = f"distill.teacher={folder}", f"distill.loss={kind}", "distill.temperature=2"
        _, (example,), found = step(job, ROWS[3:4], *settings)
        models = reference.load(tiny), reference.load(folder)
        states = [model.model(torch.from_numpy(example.tokens).long()[None, :-1]).last_hidden_state for model in models]
        mask = torch.from_numpy(example.supervised[None, 1:]).long()
        heads = [model.lm_head.weight for model in models]
        loss, *_ = trl._chunked_divergence_loss(*states, *heads, mask, beta, temperature=2.0)
        assert found["loss"].item() == pytest.approx(loss.item(), rel=2e-5)
