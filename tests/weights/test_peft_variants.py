"""Adapters that PEFT wrote with more than plain LoRA: each is scored, merged, trained on, and loaded by PEFT again."""

import shutil

import pytest
import torch

import minitune
from tests.support import assert_all_close, distance, reference, slow_but
from tests.support.tiny import all_logits, write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["embed_tokens", "lm_head"]
EVERYWHERE = ["q_proj", "up_proj", *BOTH]
PATTERNS = {
    "rank_pattern": {"up_proj": 2, r"layers\.1\..*q_proj": 6},
    "alpha_pattern": {"1.mlp.up_proj": 3, "up_proj": 5},
}
# `rows` is what the embedding is resized to. The base has 330, and its tokenizer fewer.
OPTIONS = {
    "patterns": PATTERNS,
    "patterns, rslora and dora": PATTERNS | {"use_rslora": True, "use_dora": True},
    "lora on both": {"target_modules": EVERYWHERE, "rank_pattern": {"lm_head": 3}},
    "lora on both, kept tied": {"target_modules": EVERYWHERE, "ensure_weight_tying": True},
    "lora on both, grown": {"target_modules": EVERYWHERE, "rows": 340},
    "dora on both": {"target_modules": EVERYWHERE, "use_dora": True},
    "lora on the embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "lora on the head": {"target_modules": ["q_proj", "lm_head"]},
    "lora on the head, cut": {"target_modules": ["q_proj", "lm_head"], "rows": 320},
    "lora and a copy, grown": {
        "target_modules": ["q_proj", "embed_tokens"],
        "modules_to_save": ["lm_head"],
        "rows": 340,
    },
    "copies": {"modules_to_save": BOTH},
    "copies, grown": {"modules_to_save": BOTH, "rows": 340},
    "copies, cut": {"modules_to_save": BOTH, "rows": 320},
    "copies, grown and kept tied": {"modules_to_save": BOTH, "rows": 340, "ensure_weight_tying": True},
    "a copy of the head": {"modules_to_save": ["lm_head"]},
    "a copy of the embedding, grown": {"modules_to_save": ["embed_tokens"], "rows": 340},
    "grown": {"rows": 340},
    "rows, grown": {"trainable_token_indices": [40, 335], "rows": 340},
    "rows in the head": {"trainable_token_indices": {"lm_head": [9]}},
    "other rows in each": {"trainable_token_indices": {"embed_tokens": [40, 7], "lm_head": [9]}},
}
CASES = [f"{name}: {tying}" for name in OPTIONS for tying in ("tied", "untied")]
QUICK = [
    "patterns, rslora and dora: untied",
    "dora on both: tied",
    "copies, grown: tied",
    "lora on the head, cut: tied",
]


def resized(base, rows):
    model = reference.load(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def write_adapter(base, folder, rows=330, **options):
    """With its tokenizer, which has a token for each new row. The data has the last of them."""
    peft = pytest.importorskip("peft")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(base)
    if rows > 330:
        tokenizer.add_tokens([*(f"<{i}>" for i in range(len(tokenizer), rows - 1)), "follows"])
    tokenizer.save_pretrained(folder)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"]} | options)
    model = peft.get_peft_model(resized(base, rows), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", slow_but(QUICK, CASES))
def test_it_gives_pefts_logits_and_comes_back_to_peft(case, job, tmp_path):
    name, tying = case.split(": ")
    base = write_model(tmp_path / "base", tie_word_embeddings=tying == "tied")
    theirs = write_adapter(base, tmp_path / "start", **OPTIONS[name])
    start = minitune.load(tmp_path / "start", "model.dtype=fp32", "data.prompt={question}", "data.response={answer}")
    examples = list(start.held_out(job.data))
    expected = reference.all_logits(theirs, examples)
    assert distance(all_logits(start.stages.trainer("tuned").model, examples), expected) < 1e-5
    assert distance(reference.all_logits(reference.load(start.export(tmp_path / "merged")), examples), expected) < 1e-5

    job.train(f"model.name={base}", f"model.adapter={tmp_path / 'start'}")
    continued = reference.with_adapter(resized(base, expected.shape[1]), job.output / "adapter")
    losses = [reference.mean_loss(model, examples).item() for model in (theirs, continued)]
    assert job.metrics("eval_loss") == pytest.approx(losses, rel=1e-5) and losses[1] < losses[0]
    assert minitune.load(job.output).evaluate().loss == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("dora", [False, True])
def test_a_step_on_the_embedding_and_the_head_is_pefts(dora, job, tiny, tmp_path):
    theirs = write_adapter(tiny, tmp_path / "start", target_modules=EVERYWHERE, use_dora=dora)
    sgd = "train.optimizer=sgd", "train.lr=1", "train.max_grad_norm=null", "train.warmup_ratio=0"
    found = job.train(f"model.adapter={tmp_path / 'start'}", *sgd, "train.steps=1", "train.batch_size=10")
    reference.mean_loss(theirs, job.examples()).backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    assert_all_close(found, pytest.importorskip("peft").get_peft_model_state_dict(theirs), 1e-5)


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("layout", ["train.devices=2 train.shard=all", "train.offload=activations"])
def test_adapters_on_the_embedding_and_the_head_in_any_layout(layout, job, tiny, tmp_path):
    write_adapter(tiny, tmp_path / "start", target_modules=EVERYWHERE, use_dora=True, rows=340)
    settings = f"model.adapter={tmp_path / 'start'}", "train.optimizer=sgd", "train.samples=1"
    expected = job.train(*settings)
    assert_all_close(job.train(*settings, *layout.split()), expected, 2e-5)


def test_a_stopped_run_keeps_the_matrices_that_its_adapter_brought(job, tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    write_adapter(base, tmp_path / "start", target_modules=["q_proj", "lm_head"], rows=340, rank_pattern={"q_proj": 2})
    settings = f"model.name={base}", f"model.adapter={tmp_path / 'start'}", "train.eval_every=1", "lora.dropout=0.1"
    assert job.exit_code(*settings, "train.max_time=0.000001s") == 0
    loss, stopped = job.metrics("eval_loss")[-1], minitune.load(job.output)
    merged = reference.load(stopped.export(tmp_path / "merged"))
    assert reference.mean_loss(merged, stopped.held_out(None)).item() == pytest.approx(loss, rel=1e-5)

    shutil.move(job.output, tmp_path / "stopped")
    job.train(f"model.name={base}", f"model.adapter={tmp_path / 'stopped'}")
    assert job.metrics("eval_loss")[0] == pytest.approx(loss, rel=1e-6)


def test_more_tokens_go_after_a_copys_rows_and_not_beside_a_lora(job, tiny, tmp_path, capsys):
    write_adapter(tiny, tmp_path / "copies", modules_to_save=BOTH, rows=340)
    saved = job.train(f"model.adapter={tmp_path / 'copies'}", "model.add_tokens=[What]")
    assert len(saved["base_model.model.lm_head.weight"]) == 341
    write_adapter(tiny, tmp_path / "lora", target_modules=EVERYWHERE)
    settings = f"model.adapter={tmp_path / 'lora'}", "model.add_tokens=[What]", "--restart"
    assert "no place for new rows" in job.refusal(capsys, *settings)


def test_token_rows_under_a_lora_are_refused(job, tmp_path, capsys):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    write_adapter(base, tmp_path / "start", target_modules=["lm_head"], trainable_token_indices=[7])
    assert "both trained token rows" in job.refusal(capsys, f"model.name={base}", f"model.adapter={tmp_path / 'start'}")
