"""Hybrid sharding, from a pair of groups, a device mesh, or the hosts of the job."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import (
    TRANSPORTS,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    loss,
    pair,
    seeded,
    shard,
    whole_grads,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_flat import CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat.testing import assert_matches_plain, distributed, plain_backward, run

HYBRID = ShardingStrategy.HYBRID_SHARD


def on_mesh(*shape):
    return {"sharding_strategy": HYBRID, "device_mesh": init_device_mesh("cpu", shape)}


@pytest.mark.parametrize("source", ["groups", "mesh", "hosts"])
@distributed(world_size=4, env={"LOCAL_WORLD_SIZE": "2"})
def test_training_on_two_by_two(source):
    mesh = init_device_mesh("cpu", (2, 2))
    where = {
        "groups": {"process_group": (mesh.get_group(1), mesh.get_group(0))},
        "mesh": {"device_mesh": mesh},
        "hosts": {},
    }[source]
    for strategy, make in (HYBRID, TiedNet), (ShardingStrategy._HYBRID_SHARD_ZERO2, MixedNet):
        for use_orig_params in False, True:
            wrap = functools.partial(
                shard, sharding_strategy=strategy, use_orig_params=use_orig_params, **where
            )
            assert_matches_plain(make, loss, wrap=wrap)
    model = wrap(Net())
    assert (model.rank, model.world_size, model.transport) == (dist.get_rank() % 2, 2, "shm")


@distributed(world_size=3)
def test_meshes_with_one_row_or_column():
    for options in on_mesh(1, 3), on_mesh(3, 1), {"sharding_strategy": HYBRID}:
        assert_matches_plain(TiedNet, loss, wrap=functools.partial(shard, **options))
    assert_matches_plain(Net, loss, device_mesh=init_device_mesh("cpu", (3,)))


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=4)
def test_offloading_accumulation_and_clipping(transport):
    options = on_mesh(2, 2) | {"cpu_offload": CPUOffload(offload_params=True), "transport": transport}
    for use_orig_params in False, True:
        plain, model = pair(TiedNet, use_orig_params=use_orig_params, **options)
        for step in 0, 3:
            backward_both(plain, model, step)
            with model.no_sync():
                backward_both(plain, model, step + 1)
            backward_both(plain, model, step + 2)
            expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            torch.testing.assert_close(model.clip_grad_norm_(0.5), expected)
            for each in plain, model:
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                each.zero_grad()
        assert_same_params(model, plain)


@distributed(world_size=4)
def test_offloading_with_mixed_precision():
    precision = MixedPrecision(torch.bfloat16, reduce_dtype=torch.float32)
    model = shard(seeded(), cpu_offload=CPUOffload(True), mixed_precision=precision, **on_mesh(2, 2))
    loss(model).backward()
    each = []
    for rank in range(4):
        low = seeded().bfloat16()
        low(batch(rank, dtype=torch.bfloat16)).float().square().mean().backward()
        each.append(whole_grads(low))
    expected = {name: sum(grads[name].float() for grads in each) / 4 for name in each[0]}
    torch.testing.assert_close(whole_grads(model), expected)


@distributed(world_size=4)
def test_a_parameter_that_one_rank_uses_gets_a_gradient_on_all_replicas():
    class Sometimes(Net):
        def forward(self, x, rank):
            return self.head(self.stem(x) if rank == 3 else x)

    def work(model, rank):
        model(batch(rank), rank).sum().backward()

    plain, model = pair(Sometimes, use_orig_params=True, **on_mesh(2, 2))
    plain_backward(plain, functools.partial(work, plain))
    work(model, dist.get_rank())
    assert_same_grads(model, plain)


@distributed(world_size=4)
def test_all_replicas_start_from_the_first_ranks_weights():
    plain = seeded(MixedNet)
    torch.manual_seed(dist.get_rank())
    model = shard(MixedNet(), **on_mesh(2, 2))
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)


@distributed(world_size=4, env={"LOCAL_WORLD_SIZE": "3"})
def test_groups_that_make_no_grid_are_refused():
    mesh = init_device_mesh("cpu", (2, 2))
    for match, options in [
        ("same number of ranks on every host", {}),
        ("pair of process groups", {"process_group": dist.group.WORLD}),
        ("the same rank in equally large groups", {"process_group": (mesh.get_group(1), dist.group.WORLD)}),
        ("2-D device_mesh", {"device_mesh": init_device_mesh("cpu", (4,))}),
    ]:
        with pytest.raises(ValueError, match=match):
            shard(Net(), sharding_strategy=HYBRID, **options)


def test_the_example_learns(monkeypatch):
    examples = Path(__file__).resolve().parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    train = runpy.run_path(str(examples / "hybrid_sharding.py"))["train"]
    for losses in run(train, 4, args=(2, 8)):
        assert losses[-1] < losses[0] - 1
