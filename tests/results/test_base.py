"""A result belongs to one base, and to the code that it was trained with."""

import shutil

import pytest

import minitune
from minitune.models import block, decoder
from minitune.weights import shards
from minitune.weights.source import ModelSource
from tests.forks.test_edits import edit
from tests.support import newer, reference
from tests.support.jobs import Job
from tests.support.tiny import TEMPLATE, write_model

REFUSAL = "are not those that"


def retune(folder, name="model.layers.1.mlp.up_proj.weight"):
    """By one number, at a tensor's very end."""

    def nudged(tensors):
        tensors[name].view(-1)[-1] += 0.01
        return tensors

    newer.rewrite(folder, nudged)


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "base")


@pytest.mark.parametrize("what", ["", "adapter", "copy", "checkpoints/step-000000003"])
def test_on_another_fine_tune_of_its_base_it_is_refused_unless_that_is_named(what, base, tmp_path, command):
    job = Job(base, tmp_path)
    job.train()
    (job.output / "copy").mkdir()
    for path in job.output.glob("adapter/adapter_*"):  # all that PEFT needs
        shutil.copy(path, job.output / "copy")
    retune(base)
    named = job.output / what
    train = "train", f"model.adapter={named}", f"data.train={job.data}", "data.text={answer}", f"output={tmp_path}/b"
    for arguments in (
        ("export", named, "--to", tmp_path / "merged"),
        ("export", named, "--to", tmp_path / "merged.gguf", "--no-check"),
        ("export", named, "--to", tmp_path / "merged-lora.gguf", "--adapter"),
        ("generate", named, "--prompt", "Hi", "--max-tokens", 1),
        train,
    ):
        before = set(tmp_path.glob("merged*"))
        assert REFUSAL in command(*arguments, code=2).err and set(tmp_path.glob("merged*")) == before
        assert REFUSAL in command(*arguments, f"model.name={base}").err


def test_every_tensor_counts_and_how_they_are_stored_does_not(base, tmp_path):
    def identity(folder):
        trainer = minitune.Trainer({"model": {"name": str(folder)}, "train": {"debug": True}})
        return trainer.planned.source.identity(trainer.model).value

    seen = {identity(base)}
    reference.load(base).save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    for path in base.glob("*.json"):
        shutil.copy(path, tmp_path / "shards")
    assert identity(tmp_path / "shards") in seen
    names = list(ModelSource(minitune.load(base).config).checkpoint.names)
    for name in names:
        retune(base, name)
        seen.add(identity(base))
    assert len(seen) == len(names) + 1


def test_no_tensor_is_read_for_the_identity_alone(job, tmp_path, monkeypatch):
    read, names = shards.Shards.read, []
    monkeypatch.setattr(shards.Shards, "read", lambda self, name: names.append(name) or read(self, name))
    for use in (job.train, lambda: minitune.load(job.output).export(tmp_path / "merged")):
        names.clear()
        use()
        assert names.count("model.layers.0.mlp.up_proj.weight") == 1


def test_an_adapter_that_names_no_identity_opens_on_any_base(base, tmp_path):
    job = Job(base, tmp_path)
    job.train()
    reference.with_adapter(reference.load(base), job.output / "adapter").save_pretrained(tmp_path / "theirs")
    retune(base)
    assert minitune.load(tmp_path / "theirs").export(tmp_path / "merged").exists()


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_fork_that_changes_the_base_as_it_loads(job, quantize, tmp_path, monkeypatch):
    load = ModelSource.load

    def as_pissa_would(self, model, *others):
        load(self, model, *others)
        weight = model.blocks[0].mlp.up_proj.weight
        weight.data.mul_(0.5) if quantize == "none" else weight.packed.bitwise_not_()

    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", as_pissa_would)
        job.train(f"model.quantize={quantize}")
        assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
        with pytest.raises(minitune.UserError, match="a fork's code has changed"):
            minitune.load(job.output).export(tmp_path / "merged")
    for name in (job.output, job.output / "adapter", job.output / "checkpoints" / "step-000000003"):
        with pytest.raises(minitune.UserError, match="a fork's code has changed"):
            minitune.load(name).generate("Hi", max_tokens=1)
    assert not list(tmp_path.glob("merged*"))


@pytest.mark.parametrize("name", ["model.norm", "model.embed_tokens", "model.layers.1.mlp.up_proj"])
def test_a_loop_that_changes_the_base(job, name, tmp_path):
    trainer = minitune.Trainer(job.config)
    trainer.model.get_submodule(name).weight.data[-1] = 0
    with pytest.raises(minitune.UserError, match="a fork's code has changed"):
        minitune.load(trainer.save(tmp_path / "mine")).export(tmp_path / "merged")


@pytest.mark.parametrize(
    ("function", "before", "after", "name"),
    [
        (block.MLP.forward, "return output", "return 1.1 * output", "mlp"),
        (block.MLP.activate, "swiglu(gate, up,", "swiglu(up, gate,", "model"),
        (block.Block.forward, "return x +", "return 0.9 * x +", "model"),
        (block.Attention.score_scale, "**-0.5", "**-0.4", "model"),
        (decoder.Decoder.embed, "(x)", "(2 * x)", "model"),
    ],
    ids=["mlp", "activation", "block", "attention", "decoder"],
)
@pytest.mark.parametrize("method", ["lora", pytest.param("full", marks=pytest.mark.slow)])
def test_an_edit_between_the_ops_is_not_exported(job, method, function, before, after, name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        edit(patch, function, before, after)
        job.train(f"train.method={method}")
        with pytest.raises(minitune.UserError, match=f"{name} has been edited"):
            minitune.load(job.output).export(tmp_path / "merged")
    with pytest.raises(minitune.UserError, match=f"trained with an edited {name}"):
        minitune.load(job.output)


def test_nor_is_a_patch_to_a_family(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "gemma", newer.GEMMA3)
    spec = type(minitune.load(folder).origin.source.spec)
    monkeypatch.setattr(spec, "scale_embeddings", lambda self, x: x)
    with pytest.raises(minitune.UserError, match="scale_embeddings has been edited"):
        minitune.load(folder).export(tmp_path / "merged")


def test_nor_is_one_to_the_experts(tiny, tmp_path, monkeypatch):
    forward = minitune.RoutedExperts.forward
    monkeypatch.setattr(minitune.RoutedExperts, "forward", lambda *arguments: 0.3 * forward(*arguments))
    with pytest.raises(minitune.UserError, match=r"RoutedExperts\.forward has been edited"):
        minitune.load(write_model(tmp_path / "experts", newer.QWEN3_MOE)).export(tmp_path / "merged")


def test_a_qlora_adapter_by_itself_is_the_model_that_was_trained(job, tmp_path):
    job.train("model.quantize=nf4")
    adapter = minitune.load(shutil.copytree(job.output / "adapter", tmp_path / "copy"), "model.dtype=fp32")
    for model in (adapter, minitune.load(adapter.export(tmp_path / "merged"), "model.dtype=fp32")):
        assert model.evaluate(job.data).loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)


def test_a_checkpoint_is_refused_once_its_template_has_changed(job, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(TEMPLATE)
    job.train(f"data.chat_template={template}")
    template.write_text("Hi. " + TEMPLATE)
    with pytest.raises(minitune.UserError, match="template or the tokenizer has changed"):
        minitune.load(job.output / "best")
    assert "Hi. " in minitune.load(job.output / "best", f"data.chat_template={template}").full_prompt("x")
    assert "Hi. " not in minitune.load(job.output).full_prompt("x")
