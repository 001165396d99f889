"""Checkpoints that show which save each of their bytes came from, and a hook on the steps of a save."""

import contextlib

import pytest
import torch
import torch.distributed.checkpoint  # once, before the ranks are forked
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import load_checkpoint, save_checkpoint
from fsdp_flat.checkpoint.folder import storage

WRITES = ("make_folder", "create", "put", "remove", "remove_folder")
READS = ("list", "get", "open")


class Stamped:
    """A small model, all of whose weights are the number of the save."""

    def __init__(self, width=4):
        self.model = FSDP(nn.Sequential(nn.Linear(width, width), nn.Linear(width, 3)))

    def fill(self, number):
        for param in self.model.parameters():
            param.data.fill_(number)

    def save(self, folder, number, **options):
        self.fill(number)
        return save_checkpoint(folder, self.model, extra=number, **options)

    def load(self, folder, **options):
        self.fill(-1)
        number = load_checkpoint(folder, self.model, **options)
        values = torch.cat([each.flatten() for each in self.model.state_dict().values()])
        assert values.unique().tolist() == [number]
        return number


@contextlib.contextmanager
def fails(message, kind=RuntimeError):
    """And not in the way that tells a program to start afresh."""
    with pytest.raises(kind, match=message) as raised:
        yield
    assert not isinstance(raised.value, FileNotFoundError)


@contextlib.contextmanager
def before_each_step(hook, methods=WRITES + READS):
    """Call `hook(method, name)` before each of these operations on a folder or a URL."""

    def hooked(method, original):
        def call(self, name="", *args):
            hook(method, name)
            return original(self, name, *args)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for kind in storage.LocalStorage, storage.UrlStorage:
            for method in methods:
                patch.setattr(kind, method, hooked(method, getattr(kind, method)))
        yield
