"""The transports at sizes that take their other paths: batches, large shards, full socket buffers."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, assert_same_grads, backward_both, loss, seeded, shard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import OutOfStepError
from fsdp_flat._comm.pool import Pool
from fsdp_flat._comm.transports.shm import ONE_SLOT_BYTES
from fsdp_flat.testing import distributed, run
from fsdp_flat.wrap import ModuleWrapPolicy


def chain(widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in zip([7, *widths], widths, strict=False)))


def wide_pair(widths, transport, **options):
    plain, module = (seeded(lambda: chain(widths)) for _ in range(2))
    return plain, FSDP(module, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), transport=transport, **options)


@pytest.mark.parametrize("transport", TRANSPORTS)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([3, 64, 300, 1024, 1531]), min_size=3, max_size=8),
    st.integers(2, 3),
    st.booleans(),
)
def test_gradients_match_for_any_mix_of_unit_sizes(transport, widths, world_size, use_orig_params):
    def train():
        plain, model = wide_pair(widths, transport, use_orig_params=use_orig_params)
        for step in range(2):  # the second adds to the first
            backward_both(plain, model, step)
            assert_same_grads(model, plain)

    run(train, world_size)


@distributed(3)
def test_large_units_take_turns_in_one_slot():
    plain, model = wide_pair([2100, 2100, 2100, 64, 64], "shm")
    if dist.get_rank() == 1:  # so the others reach the next unit while it has the slot still to read
        model[1].register_full_backward_pre_hook(lambda *_: time.sleep(0.1))
    backward_both(plain, model)
    assert_same_grads(model, plain)
    slots = model._unit.topology.shards._slots._buffers
    assert [slot.nbytes >= ONE_SLOT_BYTES for slot in slots if slot].count(True) == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed([2, 3])
def test_ranks_recover_from_a_mismatch_in_the_middle_of_large_transfers(transport):
    plain, model = wide_pair([2048, 2048, 2048, 3], transport)
    backward_both(plain, model)
    with pytest.raises(OutOfStepError, match="out of step"):
        loss(model) if dist.get_rank() else model.state_dict()
    backward_both(plain, model, 1)
    assert_same_grads(model, plain)


@pytest.mark.parametrize(
    ("environment", "argument", "chosen"),
    [("", None, "shm"), ("auto", None, "shm"), ("p2p", None, "p2p"), ("p2p", "collective", "collective")],
)
def test_the_argument_overrides_the_environment(environment, argument, chosen):
    found = run(
        lambda: shard(seeded(), transport=argument).transport, env={"FSDP_FLAT_TRANSPORT": environment}
    )
    assert found == [chosen, chosen]


@distributed
def test_ranks_that_cannot_share_memory_use_p2p():

    if dist.get_rank() == 1:  # as in another PID namespace, where the path is not the segment
        os.readlink = lambda path: "socket:[1]"
    assert shard(seeded()).transport == "p2p"
    with pytest.raises(ValueError, match="transport='shm' cannot be used, because rank 1 cannot share"):
        shard(seeded(), transport="shm")


def test_the_pool_leaves_a_buffer_to_a_tensor_that_still_uses_it():
    pool = Pool(torch.device("cpu"))
    first = pool.take(64)
    first.flat(torch.float32, 16)
    pool.give(first, None)
    assert pool.take(48) is first
    kept = first.flat(torch.float32, 16)[:4]
    pool.give(first, None)
    assert pool.take(64).memory.data_ptr() != kept.data_ptr()


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_ranks_that_cast_differently_never_read_each_others_bytes(transport):
    model = shard(seeded(), transport=transport).to([torch.half, torch.bfloat16][dist.get_rank()])
    with pytest.raises(OutOfStepError, match="had cast"), FSDP.summon_full_params(model):
        pass
    with pytest.raises(OutOfStepError, match="had cast"):
        model.state_dict()
