"""Every family through the commands as users run them, with the planner's trace."""

import pytest

import minitune
from minitune.device import constant
from tests.support import families, newer, slow_but
from tests.support.tiny import write_model

EVERY_VARIANT = [*families.VARIANTS, *newer.VARIANTS]
QUICK = ["qwen3", "v3", "qwen3.5", "gemma-4-e"]


@pytest.mark.unhurried
@pytest.mark.parametrize("variant", slow_but(QUICK, EVERY_VARIANT))
def test_it_trains_samples_and_scores_with_the_default_settings(job, variant, tmp_path, capsys):
    write, variants = (
        (write_model, families.VARIANTS) if variant in families.VARIANTS else (newer.write, newer.VARIANTS)
    )
    base = write(tmp_path / "base", variants[variant])
    constant.cache_clear()  # as in a new process, where the trace is the first to ask

    job.train(f"model.name={base}", "model.quantize=nf4", "train.steps=1", "train.samples=1")

    assert "Traced peak" in capsys.readouterr().err
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-4)
