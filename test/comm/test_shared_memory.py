"""What else can reach the memory under `shm`: queues, forked children, the kernel and its limits."""

import ctypes
import mmap
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import (
    TRANSPORTS,
    Net,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    loss,
    net_with,
    pair,
    seeded,
    shard,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fsdp_flat._base import pages
from fsdp_flat.testing import distributed

MB = 2**20
MCL_FUTURE = 2


def train(plain, model, steps=4, loss=loss):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for step in range(steps):
        backward_both(plain, model, step, loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_params(model, plain)


@distributed
def test_python_needs_no_memfd_create():
    vars(os).pop("memfd_create", None)  # as on conda-forge
    train(*pair(transport="shm"), steps=1)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 4 * mmap.PAGESIZE), st.data())
def test_a_private_mapping_shows_the_shared_bytes_once_its_pages_are_dropped(nbytes, data):
    with pages.anonymous_file("test", nbytes) as file:
        shared, private = (
            torch.empty(0, dtype=torch.uint8).set_(pages.map_file(file, nbytes, copy_on_write=each))
            for each in (False, True)
        )
    private[data.draw(st.lists(st.integers(0, nbytes - 1), min_size=1, max_size=3))] = 0
    shared.fill_(2)
    assert not (private == 2).all()
    pages.drop_private_pages(private.data_ptr(), nbytes)
    assert (private == 2).all()


@pytest.mark.parametrize("at_step", [0, 3])
@distributed
def test_a_write_that_changes_no_value_leaves_no_stale_page(at_step):
    calls = []

    def forward(self, x):
        if type(self.head.weight) is not nn.Parameter:
            calls.append(None)
            if len(calls) == at_step + 1:
                dist.broadcast(self.head.weight.data, 0)
        return Net.forward(self, x)

    train(*pair(net_with(forward), transport="shm"), steps=at_step + 3)
    assert len(calls) == at_step + 3


@distributed
def test_a_refused_write_is_gone_by_the_backward_of_an_earlier_forward():
    def forward(self, x):
        if not torch.is_grad_enabled():
            self.head.weight.zero_()
        return Net.forward(self, x)

    plain, model = pair(net_with(forward), transport="shm")

    def loss_then_refusal(each, rank, step):
        result = loss(each, rank, step)
        if each is model:
            with pytest.raises(RuntimeError, match="in place"), torch.no_grad():
                model(batch())
        return result

    backward_both(plain, model, loss=loss_then_refusal)
    assert_same_grads(model, plain)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("when", ["in forward", "after forward", "after the next has begun"])
@distributed
def test_a_weight_that_went_to_another_process_is_apart_from_the_model(transport, when):
    held, sent = [], []

    def send():  # what a queue does with a tensor, and the receiver's view of the result
        storage = held.pop(0).untyped_storage().share_memory_()
        sent.append(torch.UntypedStorage._new_shared_fd_cpu(*storage._share_fd_cpu_()))

    def forward(self, x):
        if type(self.head.weight) is not nn.Parameter:
            if held:
                send()
            for storage in sent:
                storage.fill_(0)
            if not sent:
                held.append(self.head.weight.detach())
        result = Net.forward(self, x)
        if held and when == "in forward":
            send()
        return result

    def send_after_forward(each, rank, step):
        result = loss(each, rank, step)
        if held and when == "after forward":
            send()
        return result

    train(*pair(net_with(forward), transport=transport), loss=send_after_forward)
    assert len(sent) == 1


@pytest.mark.parametrize("transport", ["shm", "p2p"])
@distributed
def test_a_forked_child_cannot_write_the_weights(transport):
    plain, model = pair(transport=transport, use_orig_params=True)
    pieces = [param.detach() for param in model.parameters()]
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        for piece in pieces:
            piece.zero_()
        os._exit(0)
    ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert ending == (-signal.SIGSEGV if transport == "shm" else 0)
    train(plain, model, steps=1)


@pytest.mark.parametrize("when", ["before", "after"])
@distributed
def test_locked_memory_trains(when):
    if os.geteuid():
        pytest.skip("locking all memory needs root")
    libc = ctypes.CDLL(None)
    if when == "before" and libc.mlockall(MCL_FUTURE):
        pytest.skip("may not lock memory")
    plain, model = pair(transport="shm")
    train(plain, model, steps=1)
    # What `mlockall` would do to our mappings, without its gigabyte of torch's.
    for address, nbytes in pages._MAPPINGS.items() if when == "after" else ():
        if libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(nbytes)):
            pytest.skip("may not lock memory")
    train(plain, model)


@pytest.mark.parametrize("limit", ["RLIMIT_FSIZE", "RLIMIT_AS", "RLIMIT_DATA"])
@distributed
def test_a_model_that_passes_a_limit_of_one_rank_takes_another_transport(limit):
    def make():
        return nn.Sequential(nn.Linear(7, 2048), nn.Linear(2048, 2048))

    assert shard(seeded()).transport == "shm"
    plain, module = seeded(make), seeded(make)
    kind = getattr(resource, limit)
    before = resource.getrlimit(kind)
    size, *_, data, _ = (int(n) * mmap.PAGESIZE for n in Path("/proc/self/statm").read_text().split())
    allowed = {"RLIMIT_FSIZE": 8 * MB, "RLIMIT_AS": size + 64 * MB, "RLIMIT_DATA": data + 64 * MB}[limit]
    if dist.get_rank() == 1:
        resource.setrlimit(kind, (allowed, before[1]))
    with pytest.raises(ValueError, match=r"rank 1 cannot share memory.*ulimit"):
        shard(module, transport="shm")
    model = shard(module)
    assert [model.transport, shard(seeded()).transport] == ["p2p", "shm"]
    resource.setrlimit(kind, before)
    backward_both(plain, model)
    assert_same_grads(model, plain)
