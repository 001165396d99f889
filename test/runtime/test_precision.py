"""MixedPrecision, autocast, and casts after wrapping."""

import copy
import dataclasses
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from common import (
    STRATEGIES,
    TRANSPORTS,
    WIDTH,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    both_modes,
    loss,
    pair,
    seeded,
    shard,
    whole_grads,
)
from replica import same_script, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_flat import CPUOffload, MixedPrecision
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import assert_matches_plain, distributed

BF16 = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)


def low_precision_grads(plain, dtype, step):
    """Each rank's gradients, from a copy of the plain model in `dtype`."""
    for rank in range(dist.get_world_size()):
        low = copy.deepcopy(plain).to(dtype)
        low(batch(rank, step, dtype)).float().square().mean().backward()
        yield {name: p.grad.float() for name, p in low.named_parameters() if p.grad is not None}


def mean_grads(plain, dtype, step=0):
    each = list(low_precision_grads(plain, dtype, step))
    return {name: torch.stack([grads[name] for grads in each]).mean(0) for name in each[0]}


@both_modes
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=[1, 3])
def test_low_precision_compute_with_full_precision_shards(transport, use_orig_params):
    for strategy, dtype in zip(STRATEGIES, [torch.bfloat16, torch.float16, torch.bfloat16], strict=True):
        plain, model = pair(
            mixed_precision=MixedPrecision(param_dtype=dtype, reduce_dtype=torch.float32),
            cpu_offload=CPUOffload(offload_params=dtype == torch.float16),
            sharding_strategy=strategy,
            transport=transport,
            use_orig_params=use_orig_params,
        )
        for step in range(2):
            loss(model, step=step).backward()
            torch.testing.assert_close(whole_grads(model), mean_grads(plain, dtype, step))
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
            plain.load_state_dict(model.state_dict())


@both_modes
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_the_dtype_of_the_reduction_and_of_the_gradients(transport, use_orig_params):
    for precision, computed, kept in [
        (MixedPrecision(param_dtype=torch.bfloat16), torch.bfloat16, torch.float32),
        (MixedPrecision(reduce_dtype=torch.bfloat16), torch.float32, torch.float32),
        (MixedPrecision(torch.bfloat16, keep_low_precision_grads=True), torch.bfloat16, torch.bfloat16),
    ]:
        plain, model = pair(mixed_precision=precision, transport=transport, use_orig_params=use_orig_params)
        assert model(batch()).dtype == computed
        loss(model).backward()
        assert {(p.dtype, p.grad.dtype) for p in model.parameters() if p.numel()} == {(torch.float32, kept)}
        expected = mean_grads(plain, computed)
        for name, grad in whole_grads(model).items():
            assert torch.equal(grad, grad.bfloat16().to(kept))
            # Each rank's gradient is rounded to 8 bits, and so is their mean.
            torch.testing.assert_close(grad.float(), expected[name], rtol=2**-7, atol=2**-9)


@both_modes
@distributed
def test_integer_parameters_keep_their_dtype(use_orig_params):
    plain, model = pair(MixedNet, mixed_precision=BF16, use_orig_params=use_orig_params)
    expected = copy.deepcopy(plain).bfloat16()(batch(dtype=torch.bfloat16))
    torch.testing.assert_close(model(batch()), expected, rtol=0, atol=0)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)


@distributed
def test_which_inputs_are_cast():
    class Spy(nn.Module):
        def __init__(self, inner=None):
            super().__init__()
            self.weight, self.inner = nn.Parameter(torch.ones(3)), inner

        def forward(self, x, *, ids):
            assert ids.dtype == torch.int64
            return [x.dtype, *(self.inner(x.float(), ids=ids) if self.inner else [])]

    def seen(**flags):
        precision = MixedPrecision(param_dtype=torch.float16, **flags)
        model = FSDP(Spy(FSDP(Spy(), mixed_precision=precision)), mixed_precision=precision)
        return model(torch.ones(1), ids=torch.arange(2))

    assert seen() == [torch.float16, torch.float32]
    assert seen(cast_forward_inputs=True) == [torch.float16, torch.float16]
    assert seen(cast_root_forward_inputs=False) == [torch.float32, torch.float32]


@distributed
def test_inputs_are_cast_inside_containers_and_changes_to_those_reach_the_caller():
    @dataclasses.dataclass
    class Inputs:
        x: torch.Tensor

    class Caching(nn.Linear):
        def forward(self, inputs, cache):
            cache["outputs"].append(super().forward(inputs.x + cache["offsets"][0]))

    model = FSDP(Caching(WIDTH, 2), mixed_precision=BF16)
    inputs, cache = Inputs(batch()), {"offsets": (batch(),), "outputs": [batch()]}
    model(inputs, cache)
    assert [each.dtype for each in cache["outputs"]] == [torch.float32, torch.bfloat16]
    assert inputs.x.dtype == cache["offsets"][0].dtype == torch.float32


@distributed
def test_units_may_differ_in_precision():
    plain, net = seeded(), seeded()
    net.head = FSDP(net.head, mixed_precision=MixedPrecision(torch.float32, cast_forward_inputs=True))
    model = FSDP(net, mixed_precision=BF16)
    head, plain.head = plain.head, nn.Identity()
    expected = head(plain.bfloat16()(batch(dtype=torch.bfloat16)).float())
    torch.testing.assert_close(model(batch()), expected, rtol=0, atol=0)


@both_modes
@distributed
def test_batch_norm_stays_in_full_precision(use_orig_params):
    def make():
        return nn.Sequential(nn.Linear(WIDTH, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))

    plain, model = pair(make, mixed_precision=BF16, use_orig_params=use_orig_params)
    first, norm, last = plain
    expected = last.bfloat16()(norm(first.bfloat16()(batch(dtype=torch.bfloat16)).float()).bfloat16())
    output = model(batch())
    output.sum().backward()
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict()["1.running_var"], norm.running_var, rtol=0, atol=0)


@distributed
def test_other_classes_can_stay_in_full_precision():
    precision = MixedPrecision(torch.bfloat16, _module_classes_to_ignore=[nn.LayerNorm])
    model, seen = shard(Net(), mixed_precision=precision), []
    for module in model.blocks[0].norm.module, model.blocks[0].up:
        module.register_forward_hook(lambda module, args, out: seen.append((module.weight.dtype, out.dtype)))
    loss(model).backward()
    assert seen == [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16)]


@distributed
def test_a_buffer_that_forward_changes_is_saved_in_its_own_dtype():
    class Counting(nn.Linear):
        def forward(self, x):
            assert self.counts.dtype == torch.bfloat16
            self.counts[0] += 1
            return super().forward(x)

    module = Counting(WIDTH, 2)
    module.register_buffer("counts", torch.tensor([0.0, 1 / 3]))
    model = FSDP(module, mixed_precision=BF16)
    for count in 1.0, 2.0:
        loss(model).backward()
        assert torch.equal(model.state_dict()["counts"], torch.tensor([count, 1 / 3]))


@both_modes
@pytest.mark.parametrize("transport", ["shm", "p2p"])
@distributed(env={"FSDP_USE_FULL_PREC_IN_EVAL": "1"})
def test_full_precision_in_eval(transport, use_orig_params):
    plain, model = pair(MixedNet, mixed_precision=BF16, transport=transport, use_orig_params=use_orig_params)
    for _ in range(2):
        assert model.train()(batch()).dtype == torch.bfloat16
        torch.testing.assert_close(model.eval()(batch()), plain(batch()), rtol=0, atol=0)
    backward_both(plain, model)
    assert_same_grads(model, plain)


@both_modes
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_autocast(transport, use_orig_params):
    def under_autocast(model, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, rank, step)

    wrap = functools.partial(shard, transport=transport, use_orig_params=use_orig_params)
    assert_matches_plain(Net, under_autocast, wrap=wrap)
    # Held open, autocast would serve the plain model the casts of its first weights.
    plain, model = seeded(), wrap(seeded())
    with torch.autocast("cpu", torch.bfloat16):
        for step in range(3):
            loss(model, step=step).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
    for step in range(3):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            sum(loss(plain, rank, step) for rank in range(2)).div(2).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        plain.zero_grad()
    assert_same_params(model, plain)


@both_modes
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_casts_after_wrapping(transport, use_orig_params):
    plain, model = pair(TiedNet, transport=transport, use_orig_params=use_orig_params)
    backward_both(plain, model)
    for each in plain, model:
        assert each.to(torch.float64) is each
    assert_same_params(model, plain)
    backward_both(plain, model, loss=lambda m, rank, step: m(batch(rank, step, torch.float64)).sum())
    assert_same_grads(model, plain, rtol=1e-6, atol=1e-6)  # the first part was reduced in float32
    for each in plain, model:
        each.half()
    x = batch(dtype=torch.float16)
    torch.testing.assert_close(model(x), plain(x), rtol=0, atol=0)
    assert_same_params(model, plain, rtol=0, atol=0)


@distributed
def test_in_place_edit_of_a_cast_input_reaches_the_caller_with_its_graph():
    class Adding(nn.Linear):
        def forward(self, x, total):
            total.add_(super().forward(x))

    plain = seeded(lambda: Adding(WIDTH, 3)).bfloat16()
    model = FSDP(seeded(lambda: Adding(WIDTH, 3)), mixed_precision=MixedPrecision(torch.bfloat16))
    want, got = torch.zeros(5, 3, dtype=torch.bfloat16), torch.zeros(5, 3)
    plain(batch(0).bfloat16(), want)
    model(batch(0), got)
    torch.testing.assert_close(got, want.float())
    want.sum().backward()
    got.sum().backward()
    assert_same_grads(model, plain, check_dtype=False)


@distributed
def test_autocast_keeps_no_copy_of_the_weights_until_backward():
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op is torch.ops.aten._to_copy.default and result.shape == (11, 7):
                made.append(weakref.ref(result.untyped_storage()))
            return result

    def work(model, step):
        made.clear()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), Casts():
            value = loss(model, step=step)
        assert [each() is None for each in made] == [isinstance(model, FSDP)] * 3
        value.backward()

    made = []
    same_script(lambda model: train(model, work))
