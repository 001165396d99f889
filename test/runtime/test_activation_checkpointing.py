"""Activation checkpointing, reentrant or not, inside or outside a unit."""

import functools

import pytest
import torch
from common import (
    TRANSPORTS,
    Block,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    backward_both,
    batch,
    loss,
    seeded,
    shard,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, ShardingStrategy
from fsdp_flat.testing import assert_matches_plain, distributed

pytestmark = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])


def around_each_unit(net, run, x):
    for block in net.blocks:
        x = run(block, x)
    return x


def around_several_units(net, run, x):
    return run(lambda y: net.blocks[2](net.blocks[1](y)), net.blocks[0](x))


def around_a_unit_twice_and_the_roots_weights(net, run, x):
    x = run(lambda y: net.stem(net.blocks[0](y)), x)
    return net.blocks[2](run(net.blocks[0], net.blocks[1](x)))


def inside_each_unit(net, run, x):
    for block in net.blocks:
        inner = getattr(block, "module", block)
        inner.forward = lambda y, inner=inner: run(functools.partial(Block.forward, inner), y)
        x = block(x)
    return x


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_the_checkpoint_function(transport, reentrant):
    def make(base, body):
        class Checkpointed(base):
            def forward(self, x):
                run = functools.partial(checkpoint, use_reentrant=reentrant)
                return self.head(body(self, run, self.stem(x)))

        return Checkpointed()

    for body in (
        around_each_unit,
        around_several_units,
        around_a_unit_twice_and_the_roots_weights,
        inside_each_unit,
    ):
        for base, strategy, orig in [
            (TiedNet, ShardingStrategy.FULL_SHARD, False),
            (MixedNet, ShardingStrategy.SHARD_GRAD_OP, True),
        ]:
            wrap = functools.partial(
                shard, sharding_strategy=strategy, transport=transport, use_orig_params=orig
            )
            assert_matches_plain(functools.partial(make, base, body), loss, wrap=wrap, steps=2)


def wrapper_for(reentrant):
    impl = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    return functools.partial(checkpoint_wrapper, checkpoint_impl=impl)


def checkpoint_blocks(model, wrapper, kind=Block):
    apply_activation_checkpointing(model, wrapper, lambda module: isinstance(module, kind))
    return model


def by_hand(net, wrapper, **options):
    net.blocks = nn.ModuleList(FSDP(wrapper(block), **options) for block in net.blocks)
    return FSDP(net, **options)


PLACEMENTS = {
    "after wrapping": lambda net, wrapper, **options: checkpoint_blocks(shard(net, **options), wrapper),
    "before wrapping": lambda net, wrapper, **options: shard(checkpoint_blocks(net, wrapper), **options),
    "around wrappers": lambda net, wrapper, **options: checkpoint_blocks(
        shard(net, **options), wrapper, FSDP
    ),
    "by hand": by_hand,
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@distributed
def test_torchs_checkpoint_wrapper(placement, reentrant):
    for orig, transport in (False, "shm"), (True, "p2p"):
        options = {"wrapper": wrapper_for(reentrant), "use_orig_params": orig, "transport": transport}
        wrap = functools.partial(PLACEMENTS[placement], **options)
        assert_matches_plain(TiedNet, loss, wrap=wrap)
        model, plain = wrap(seeded()), Net()
        model.load_state_dict(plain.state_dict())
        torch.testing.assert_close(loss(model), loss(plain))
    calls = []
    model.blocks[1].up.register_forward_hook(lambda *_: calls.append(None))
    loss(model).backward()
    assert len(calls) == 2  # it is recomputed


@pytest.mark.parametrize("placement", PLACEMENTS)
@distributed
def test_with_mixed_precision_and_no_sync(placement, reentrant):
    precision = MixedPrecision(torch.bfloat16, reduce_dtype=torch.float32)
    without = shard(seeded(), mixed_precision=precision)
    model = PLACEMENTS[placement](seeded(), wrapper_for(reentrant), mixed_precision=precision)
    for each in without, model:
        with each.no_sync():
            loss(each).backward()
        loss(each, step=1).backward()
    assert_same_grads(model, without, rtol=0, atol=0)


@distributed
def test_with_activation_offloading(reentrant):
    def wrapper(block):
        return offload_wrapper(wrapper_for(reentrant)(block))

    plain, model = seeded(), by_hand(seeded(), wrapper)
    backward_both(plain, model)
    assert_same_grads(model, plain)


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_a_later_unit_whose_weights_one_rank_left_unused(transport, reentrant):
    class Optional(Block):
        def forward(self, x, rank):
            return super().forward(x) if rank else x * 2

    class Checkpointed(Net):
        def __init__(self):
            super().__init__(depth=1)
            self.later = Optional()

        def forward(self, x, rank):
            # The root's last operation in the checkpoint is what asks for the recomputation.
            x = checkpoint(lambda y: self.blocks[0](y).tanh(), self.stem(x), use_reentrant=reentrant)
            return self.head(self.later(x, rank))

    def loss(model, rank, step):
        return model(batch(rank, step), rank).square().mean()

    assert_matches_plain(Checkpointed, loss, wrap=functools.partial(shard, transport=transport), steps=2)
