"""Optimizers and learning-rate schedules, with the arguments and defaults of `torch.optim`."""

from gradwire_engine.nn.optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from gradwire_engine.nn.schedules import (
    CosineAnnealingLR,
    ExponentialLR,
    FormulaLR,
    MultiplicativeLR,
    MultiStepLR,
    StepLR,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "ExponentialLR",
    "FormulaLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "Optimizer",
    "RMSprop",
    "StepLR",
]
