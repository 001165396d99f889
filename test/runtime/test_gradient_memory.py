"""A large model on the CPU gives its gradient shards back to the system between steps."""

import ctypes
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from common import TRANSPORTS, assert_same_params, pair
from replica import average, backward, no_sync, train
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._base import pages
from fsdp_flat._storage import gradient
from fsdp_flat.testing import distributed

pytestmark = pytest.mark.skipif(not pages.HAS_GLIBC, reason="needs Linux and glibc")
MIB = 2**20


def private_mib():
    return int(re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.parametrize(("limit", "set_to_none", "freed"), [(32, True, 32), (33, True, 0), (32, False, 0)])
@distributed
def test_a_forward_frees_the_gradients_of_a_large_model(limit, set_to_none, freed):
    ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD: the heap itself gives nothing back
    with mock.patch.object(gradient, "HOST_RELEASE_BYTES", limit * MIB):
        layers = (nn.Linear(2048, 2048, bias=False) for _ in range(4))
        model = FSDP(nn.Sequential(*map(FSDP, layers)))
    for _ in range(4):
        before = private_mib()
        output = model(torch.ones(1, 2048))
        change = before - private_mib()
        output.sum().backward()
        model.zero_grad(set_to_none)
    assert change == pytest.approx(freed, abs=2)


@distributed(world_size=1, backend=None)
def test_mapping_empties_the_holes_of_the_heap():
    blocks = [torch.ones(100_000, dtype=torch.uint8) for _ in range(600)]  # too small for mappings
    del blocks[:-1]  # the last keeps the heap from shrinking
    mapper, before = pages.Mapper(), private_mib()
    mapper.map(MIB)
    assert before - private_mib() < 2
    mapper.map(128 * MIB)
    assert before - private_mib() > 40


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_training_with_released_gradients_matches_the_plain_model(transport, use_orig_params):
    with mock.patch.multiple(gradient, RELEASE_BYTES=0, HOST_RELEASE_BYTES=0):
        plain, model = pair(transport=transport, use_orig_params=use_orig_params)
    kept = []

    def work(each, step):
        with no_sync(each):
            backward(each, step)
        backward(each, step + 1)
        average(each)
        backward(each, step + 2)
        if each is model and step % 2:
            kept.extend((p.grad, p.grad.clone()) for p in each.parameters() if p.numel())

    with mock.patch.object(pages.MAPPER, "map", wraps=pages.MAPPER.map) as mapped:
        for each in plain, model:
            train(each, work, steps=4)
    assert mapped.call_count == 4 * len(FSDP.fsdp_modules(model))
    assert_same_params(model, plain)
    assert all(torch.equal(grad, copy) for grad, copy in kept)
