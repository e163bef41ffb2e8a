"""Any optimizer trains, stops and resumes."""

from collections import defaultdict, deque

import pytest
import torch

import minitune
from tests.support import assert_all_close, reference

STOP = "train.max_time=0.000001s"


class Hoarder(torch.optim.Optimizer):
    """Every kind of state, in every place, and all of it bears on the update."""

    def __init__(self, parameters, config):
        super().__init__(parameters, {"lr": 0.0, "shrink": 1.0, "hook": print})
        self.calls, self._hidden, self.recent, self.all = 0, 0, deque(maxlen=2), list(parameters)
        self.velocity = defaultdict(float)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self._hidden += 2
        self.recent.append(self._hidden)
        self.state["shared"] = self.state.get("shared", 0) + 0.5
        (group,) = self.param_groups
        group["shrink"] *= 0.9
        for p in self.all:
            state = self.state[p] or {"past": [], "flips": torch.zeros_like(p, dtype=torch.bool), 7: (None, "x", 1)}
            state["past"].append({"grad": p.grad.double(), "at": torch.tensor(self.calls, device=p.device)})
            state["flips"] ^= p.grad > 0
            state[7] = (None, "x", state[7][2] + 1)
            size = group["lr"] * group["shrink"] * sum(self.recent) * self.state["shared"] / state[7][2]
            p -= size * (sum(one["grad"] / one["at"] for one in state["past"]) * (1 + state["flips"])).float()
            self.velocity[p] += p.grad
            p -= group["lr"] * self.velocity[p]
            self.state[p] = state


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, config):
        super().__init__(parameters, {})
        self.base = torch.optim.AdamW(parameters, lr=config.lr)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


def adafactor(parameters, config):
    transformers = pytest.importorskip("transformers.optimization")
    return transformers.Adafactor(parameters, lr=1e-3, relative_step=False, scale_parameter=False)


def of_torch(name, **options):
    return lambda parameters, config: getattr(torch.optim, name)(parameters, **options)


QUICK = {"transformers' Adafactor": adafactor, "hoarder": Hoarder, "LBFGS": of_torch("LBFGS", max_iter=2)}
NAMES = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"]
OPTIMIZERS = QUICK | {"wrapper": Wrapper} | {name: of_torch(name) for name in NAMES}


def assert_resumes(job, make, *settings):
    minitune.train(job.config, *settings, restart=True, optimizer=make)
    expected = job.saved()
    minitune.train(job.config, *settings, STOP, restart=True, optimizer=make)
    minitune.train(job.config, *settings, STOP, optimizer=make)
    minitune.train(job.config, *settings, optimizer=make)
    assert_all_close(job.saved(), expected, 1e-5 if "train.device=cuda" in settings else 0)
    assert all(tensor.any() for tensor in expected.values())


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in OPTIMIZERS])
def test_it_resumes_bit_for_bit(job, name):
    assert_resumes(job, OPTIMIZERS[name])


def test_a_wrapped_optimizer_resumes_and_is_told_the_rate(job):
    assert_resumes(job, Wrapper, "train.lr=auto")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hoarder", "wrapper", "ASGD", "NAdam", "Adagrad"])
def test_it_resumes_on_a_gpu(job, name):
    assert_resumes(job, OPTIMIZERS[name], "train.device=cuda")


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(("name", "shard"), [("transformers' Adafactor", "none"), ("NAdam", "all"), ("RMSprop", "all")])
def test_it_resumes_on_two_ranks(job, name, shard):
    assert_resumes(job, OPTIMIZERS[name], "train.devices=2", f"train.shard={shard}")


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_one_that_cannot_step_on_shards_says_so(job):
    with pytest.raises(minitune.UserError, match=r"fails on sharded parameters .*Set train\.shard=none"):
        minitune.train(job.config, "train.devices=2", "train.shard=all", optimizer=adafactor)


@pytest.mark.parametrize("name", ["transformers' Adafactor", "LBFGS"])
def test_it_updates_as_it_does_under_peft(job, tiny, name):
    settings = "train.batch_size=10", "train.max_grad_norm=null", "train.schedule=constant", "train.warmup_steps=0"
    start = job.train(*settings, "train.steps=1", "train.lr=1e-30")
    theirs, examples = reference.with_adapter(reference.load(tiny), job.output / "adapter"), job.examples()
    trained = {key.replace(".default", ""): p for key, p in theirs.named_parameters() if p.requires_grad}
    optimizer = OPTIMIZERS[name](list(trained.values()), None)
    optimizer.param_groups[0]["lr"] = 0.01
    for _ in range(3):
        with torch.enable_grad():
            optimizer.step(torch.enable_grad()(lambda: reference.loss_and_gradients(theirs, examples)["loss"]))
    minitune.train(job.config, *settings, restart=True, optimizer=OPTIMIZERS[name])
    assert_all_close(*({key: x[key] - start[key] for key in start} for x in (job.saved(), trained)), 5e-3)


@pytest.mark.parametrize(("rates", "ratio"), [((0.5, 2.0), 4), ((0.0, 0.0), 1), ((1.0, 0.0), 0)])
def test_groups_keep_their_ratio_through_the_schedule_and_a_resume(job, rates, ratio):
    made, seen = [], []

    def two_groups(parameters, config):
        groups = [{"params": parameters[i::2], "lr": rate} for i, rate in enumerate(rates)]
        made.append(torch.optim.SGD(groups))
        return made[-1]

    for stop in ([STOP], []):
        on_step = lambda line: seen.append([group["lr"] / line["lr"] for group in made[-1].param_groups])  # noqa: E731
        minitune.train(job.config, *stop, optimizer=two_groups, on_step=on_step)
    assert seen == [[1, ratio]] * 3 and len(set(job.metrics("lr"))) > 1


def test_a_first_group_at_zero_gives_no_ratio(job):
    def backwards(parameters, config):
        return torch.optim.SGD([{"params": parameters[:1], "lr": 0.0}, {"params": parameters[1:], "lr": 1.0}])

    expected = job.train()
    with pytest.raises(minitune.UserError, match="give the first a rate above 0"):
        minitune.train(job.config, restart=True, optimizer=backwards)
    assert_all_close(job.saved(), expected, 0)


class Unsavable(torch.optim.SGD):
    def __init__(self, parameters, config):
        super().__init__(parameters)

    def step(self):
        super().step()
        self.state[self.param_groups[0]["params"][0]]["random"] = torch.Generator()


def test_what_cannot_be_saved_is_refused_at_step_1(job, capsys):
    with pytest.raises(minitune.UserError, match=r"q_proj\.lora\.A.*random is a value of type Generator"):
        minitune.train(job.config, optimizer=Unsavable)
    assert len(job.metrics("loss")) == 1
    minitune.train(job.config, "train.save_every=null", optimizer=Unsavable)
    assert "cannot be stopped and resumed" in capsys.readouterr().err and len(job.metrics("loss")) == 3
