"""Optimizers for sharded models, beyond the elementwise ones of `torch.optim` that work as they are."""

from .in_backward import StepInBackward, step_in_backward
from .whole import Adafactor, Muon, WholeOptimizer

__all__ = ["Adafactor", "Muon", "StepInBackward", "WholeOptimizer", "step_in_backward"]
