import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import gradwire as gw
from support.graphs import assert_close

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.2, "betas": (0.7, 0.6), "eps": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "amsgrad": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 2, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.6, "weight_decay": 0.1}),
]
SCHEDULES = [
    (gw.optim.StepLR(step_size=4, gamma=0.3), lambda o: lr_scheduler.StepLR(o, 4, 0.3)),
    (gw.optim.MultiStepLR(milestones=[1, 5, 5]), lambda o: lr_scheduler.MultiStepLR(o, [1, 5, 5])),
    (gw.optim.ExponentialLR(gamma=0.8), lambda o: lr_scheduler.ExponentialLR(o, 0.8)),
    (gw.optim.CosineAnnealingLR(T_max=9, eta_min=0.01), lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 0.01)),
    (gw.optim.FormulaLR(expr="1 / sqrt(1 + step)"), lambda o: lr_scheduler.LambdaLR(o, lambda k: (1 + k) ** -0.5)),
    (gw.optim.MultiplicativeLR(expr="1 + 1 / step"), lambda o: lr_scheduler.MultiplicativeLR(o, lambda k: 1 + 1 / k)),
]


class Pair:
    """One problem on both sides."""

    def __init__(self, client, rng):
        start = rng.standard_normal(21)
        self.theirs, w = torch.tensor(start, requires_grad=True), gw.parameter("w", start)
        self.loss = gw.sum(gw.sin(3 * w) + w**2)
        self.session = client.session(self.loss)

    def follow(self, optimizer, steps=15, before=lambda: None, after=lambda: None):
        for _ in range(steps):
            optimizer.zero_grad()
            (torch.sin(3 * self.theirs) + self.theirs**2).sum().backward()
            before()
            optimizer.step()
            after()
        self.session.train(self.loss, steps=steps)
        assert_close(self.session.tensors()["w"], self.theirs.detach().numpy(), 1e-9)


@pytest.fixture
def pair(client, rng):
    return Pair(client, rng)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_an_optimizer_keeps_its_state_when_its_rate_changes(pair, name, settings):
    theirs = getattr(optim, name)([pair.theirs], **settings)
    pair.session.set_optimizer(getattr(gw.optim, name)(**settings))
    pair.follow(theirs)
    theirs.param_groups[0]["lr"] = 0.004
    pair.session.set_optimizer(getattr(gw.optim, name)(**settings | {"lr": 0.004}))
    pair.follow(theirs)


@pytest.mark.parametrize(("schedule", "make"), SCHEDULES, ids=[schedule.kind for schedule, _ in SCHEDULES])
def test_a_schedule_runs_on_across_jobs(pair, schedule, make):
    theirs = optim.Adam([pair.theirs], 0.05)
    scheduler = make(theirs)
    pair.session.set_optimizer(gw.optim.Adam(lr=0.05, schedule=schedule))
    for steps in (4, 9):
        pair.follow(theirs, steps, after=scheduler.step)


def test_clipping_comes_before_the_penalties(pair):
    def before():
        torch.nn.utils.clip_grad_norm_([pair.theirs], 5)
        torch.nn.utils.clip_grad_value_([pair.theirs], 1)
        pair.theirs.grad += 0.3 * pair.theirs.detach().sign()

    pair.session.set_optimizer(gw.optim.SGD(lr=0.05, clip_norm=5, clip_value=1, l1=0.3, weight_decay=0.2))
    pair.follow(optim.SGD([pair.theirs], 0.05, weight_decay=0.2), before=before)
