"""ShardedGradScaler next to the plain model under torch's own GradScaler."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as TorchShardedGradScaler

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision
from fsdp_flat.sharded_grad_scaler import ShardedGradScaler
from fsdp_flat.testing import distributed
from fsdp_flat.wrap import ModuleWrapPolicy


def test_signature_matches_torch():
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    assert arguments(ShardedGradScaler) == arguments(TorchShardedGradScaler)


def plain_and_sharded(**options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    return plain, FSDP(copy.deepcopy(plain), auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), **options)


def overflow_one_gradient(model):
    grad = next(p.grad for p in model.parameters() if p.grad is not None and p.grad.numel())
    grad.view(-1)[0] = torch.inf


def one_parameter(grad, dtype=torch.float32, **options):
    param = nn.Parameter(torch.ones(2, dtype=dtype))
    param.grad = None if grad is None else torch.full_like(param, grad)
    scaler = ShardedGradScaler("cpu", init_scale=8.0, **options)
    scaler.scale(torch.ones(()))
    return param, torch.optim.SGD([param], lr=1.0), scaler


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@distributed(world_size=2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(fused, use_orig_params):
    plain, model = plain_and_sharded(use_orig_params=use_orig_params)
    data = torch.randn(6, 2, 4, 5)

    def train(model, scaler, batches, overflows):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, fused=fused)
        scales = []
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            if overflows and step in (0, 3):
                overflow_one_gradient(model)
            if step >= 3:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    rank, options = dist.get_rank(), {"init_scale": 64.0, "growth_interval": 2}
    expected = train(plain, torch.amp.GradScaler("cpu", **options), data, overflows=True)
    scales = train(model, ShardedGradScaler("cpu", **options), data[:, rank], overflows=rank == 0)
    assert scales == expected == [32, 32, 64, 32, 32, 64]
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))


@distributed(world_size=2)
def test_fp16_training_backs_off_until_a_step_fits():
    plain, model = plain_and_sharded(mixed_precision=MixedPrecision(param_dtype=torch.float16))
    data = torch.randn(2, 4, 5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = ShardedGradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-10)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(data[dist.get_rank()]).float().square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**10

    (plain(data).square().sum() / 2).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), atol=2e-3, rtol=0)


@distributed(world_size=2)
def test_fp16_gradients_are_unscaled():
    param, optimizer, scaler = one_parameter(4.0, torch.float16)
    scaler.step(optimizer)
    assert param.tolist() == [0.5, 0.5]


@distributed(world_size=2)
def test_a_rank_without_gradients_follows_the_others():
    for grad, scale in [(4.0, 8.0), (torch.nan, 4.0)]:
        _, optimizer, scaler = one_parameter(grad if dist.get_rank() == 1 else None)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale


@distributed(world_size=3)
def test_only_the_ranks_of_the_group_agree():
    rank = dist.get_rank()
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    param, optimizer, scaler = one_parameter(torch.inf if rank == 0 else 4.0, process_group=groups[rank // 2])
    scaler.step(optimizer)
    assert param.tolist() == ([0.5, 0.5] if rank == 2 else [1.0, 1.0])


@distributed(world_size=1)
def test_misuse_is_refused():
    _, optimizer, scaler = one_parameter(4.0)
    with pytest.raises(RuntimeError, match="closure"):
        scaler.step(optimizer, closure=lambda: 0.0)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="update"):
        scaler.step(optimizer)


def test_a_disabled_scaler_only_steps():
    param, optimizer, scaler = one_parameter(4.0, enabled=False)
    scaler.step(optimizer)
    scaler.update()
    assert param.tolist() == [-3.0, -3.0]


def test_scaled_outputs_keep_their_dtypes_and_containers():
    scaler = ShardedGradScaler("cpu", init_scale=4.0)
    half, brain, full = (torch.tensor(1.5, dtype=each) for each in (torch.half, torch.bfloat16, torch.float))
    scaled = scaler.scale([half, (brain, full)])
    assert (type(scaled), type(scaled[1])) == (list, tuple)
    torch.testing.assert_close(scaled, [half * 4, (brain * 4, full * 4)])
    torch.testing.assert_close(list(scaler.scale(iter([half]))), [half * 4])
