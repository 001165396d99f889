"""Optimizers for sharded models, beyond the elementwise ones of `torch.optim` that work as they are."""

from .whole import Adafactor, Muon, WholeOptimizer

__all__ = ["Adafactor", "Muon", "WholeOptimizer"]
