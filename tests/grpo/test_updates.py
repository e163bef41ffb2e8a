"""Several updates from one batch of samples, against TRL's losses, where the ratio is not 1."""

import pytest
import torch
from safetensors.torch import load_file

import minitune
from minitune.batch import Branches, Columns
from minitune.training.objectives.policy_losses import Sampled, gspo
from tests.grpo.conftest import PROMPTS, STOPS
from tests.grpo.test_gradient import DESCENT, drawn, evenness  # noqa: F401
from tests.support import assert_all_close, reference

LR = 0.3
TRL = {
    "dapo": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.0003, "epsilon_high": 0.0004},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


@pytest.mark.parametrize("loss", TRL)
def test_three_updates_equal_trls(job, stopping, drawn, loss, tmp_path, monkeypatch):  # noqa: F811
    trl = pytest.importorskip("trl")
    settings = [*DESCENT, "train.steps=1", "train.method=full", "data.chat_template=none", "train.micro_tokens=96"]
    settings += [f"grpo.loss={loss}", "grpo.updates=3", "grpo.beta=0.05", "grpo.temperature=0.7"]
    minitune.train(job.config, *settings, rewards=[evenness])

    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(stopping)
    tokenizer.pad_token = tokenizer.eos_token
    model = reference.load(stopping)
    model.generation_config.eos_token_id = [*STOPS, tokenizer.eos_token_id]
    theirs = TRL[loss] | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    theirs |= {"num_iterations": 3, "beta": 0.05, "temperature": 0.7}
    config = trl.GRPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=12, num_generations=4, **theirs)
    data = pytest.importorskip("datasets").Dataset.from_list(PROMPTS)
    trainer = trl.GRPOTrainer(model, [evenness], config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    ((_, groups),) = drawn
    answers = [tokens for group in groups for tokens, _ in group]
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (answers, None, None))
    samples = trainer._generate_and_score_completions([dict(row) for row in PROMPTS[:3] for _ in range(4)])
    for _ in range(3):
        model.zero_grad()
        last_loss = trainer._compute_loss(model, samples)
        last_loss.backward()
        for parameter in model.parameters():
            parameter.data -= LR * parameter.grad

    start = load_file(stopping / "model.safetensors")
    expected = {name: weight.detach() - start[name] for name, weight in model.named_parameters()}
    assert_all_close({name: weight - start[name] for name, weight in job.saved().items()}, expected, 1e-4)
    assert job.metrics("loss") == [pytest.approx(last_loss.item(), rel=1e-3)]
    (clipped,) = job.metrics("clipped_share")
    logged = trainer._metrics["train"]["cispo_clip_ratio" if loss == "cispo" else "clip_ratio/region_mean"]
    assert clipped > 0 and clipped == pytest.approx(logged[-1])


def test_gspos_ratio_is_of_an_episode_and_not_of_a_branch():
    log_r = torch.tensor([0.3, -0.1, 0.4, -0.2])
    branches = Branches((2, 1, 1), torch.tensor([2, 1, 1]), Columns(episode=torch.tensor([4.0, 4.0, 5.0])))
    losses, _ = gspo(Sampled(log_r, log_r, torch.tensor([-1.0, -1, -1, 1]), branches))
    torch.testing.assert_close(losses, torch.tensor([0.2, 0.2, 0.2, -0.2]).exp() * torch.tensor([1, 1, 1, -1]))
