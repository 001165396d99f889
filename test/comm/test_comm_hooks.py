"""register_comm_hook, with torch's own hooks and with a user's."""

import pytest
import torch
import torch.distributed as dist
from common import (
    STRATEGIES,
    TRANSPORTS,
    Net,
    TiedNet,
    assert_same_grads,
    backward_both,
    pair,
    shard,
    whole_grads,
)
from torch.distributed.algorithms._comm_hooks import default_hooks

from fsdp_flat import MixedPrecision, ShardingStrategy
from fsdp_flat.testing import distributed


@pytest.mark.filterwarnings("ignore:.*reduce_scatter_tensor")  # torch's hook uses the old name
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=[1, 3])
def test_torchs_default_hooks(transport):
    for strategy, use_orig_params in zip(STRATEGIES * 2, [False] * 3 + [True] * 3, strict=True):
        plain, model = pair(
            TiedNet, sharding_strategy=strategy, transport=transport, use_orig_params=use_orig_params
        )
        sharded = strategy is not ShardingStrategy.NO_SHARD
        hook = default_hooks.reduce_scatter_hook if sharded else default_hooks.allreduce_hook
        model.register_comm_hook(default_hooks.DefaultState(dist.group.WORLD), hook)
        backward_both(plain, model)
        with model.no_sync():
            backward_both(plain, model, step=1)
        backward_both(plain, model, step=2)
        assert_same_grads(model, plain)


@pytest.mark.filterwarnings("ignore:.*reduce_scatter_tensor")
@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed
def test_torchs_compressing_hooks(strategy):
    hooks = {
        torch.float16: default_hooks.fp16_compress_hook,
        torch.bfloat16: default_hooks.bf16_compress_hook,
    }
    for dtype, hook in hooks.items():
        plain, model = pair(sharding_strategy=strategy)
        model.register_comm_hook(default_hooks.LowPrecisionState(dist.group.WORLD), hook)
        backward_both(plain, model)
        eps = torch.finfo(dtype).eps
        assert_same_grads(model, plain, rtol=eps, atol=eps / 2)
        assert all(torch.equal(grad, grad.to(dtype).float()) for grad in whole_grads(model).values())


@distributed
def test_a_hook_gets_padded_flat_gradients_and_has_the_last_word():
    def hook(calls, whole, own):
        calls.append((whole.dtype, whole.shape == (2 * len(own),)))
        own.fill_(3)

    calls = []
    plain, model = pair(mixed_precision=MixedPrecision(reduce_dtype=torch.float16))
    model.register_comm_hook(calls, hook)
    backward_both(plain, model)
    assert calls == [(torch.float16, True)] * 4
    assert all(grad.eq(3).all() for grad in whole_grads(model).values())


@distributed
def test_refusals_have_fsdp1s_types():
    model, hybrid = shard(Net()), shard(Net(), sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    with pytest.raises(AssertionError, match="root"):
        model.blocks[0].register_comm_hook(None, print)
    with pytest.raises(AssertionError, match="hybrid"):
        hybrid.register_comm_hook(None, print)
    with pytest.raises(ValueError, match="callable"):
        model.register_comm_hook(print, None)
    model.register_comm_hook(None, print)
    with pytest.raises(AssertionError, match="already"):
        model.register_comm_hook(None, print)
