"""Weights that change between forwards, by any route."""

import copy

import pytest
import torch
import torch.distributed as dist
from common import WIDTH, Net, batch, predict, seeded, shard
from replica import (
    ORIG,
    backward,
    for_each_setting,
    same_script,
    same_training,
    train,
    trains_on,
)
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, ShardingStrategy
from fsdp_flat.testing import distributed


def in_place_through_data(model):
    for param in model.parameters():
        param.data.mul_(0.5)


def data_assigned(model):
    for param in model.parameters():
        param.data = param.data * 0.5


def data_assigned_on_one_rank(model):
    for param in model.parameters():
        param.data = param.data.clone() if dist.get_rank() else param.data
        param.data.mul_(0.5)


def through_numpy(model):
    for param in model.parameters():
        param.detach().numpy()[...] *= 0.5


def through_a_vector(model):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.5, model.parameters())


def under_inference_mode(model):
    with torch.inference_mode():
        torch._foreach_mul_(list(model.parameters()), 0.5)


def inside_summon(model):
    with FSDP.summon_full_params(model), torch.no_grad():
        model.blocks[1].up.weight[2:9] = model.stem.weight
        model.head.bias.data = torch.ones(3)


def by_loading(model):
    model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()})


def by_apply(model):
    model.apply(lambda module: isinstance(module, nn.Linear) and nn.init.eye_(module.weight))


def by_casting(model):
    model.bfloat16().float()


def moved_to_shared_memory(model):
    in_place_through_data(model.share_memory())


@pytest.mark.parametrize(
    "change",
    [
        in_place_through_data,
        data_assigned,
        data_assigned_on_one_rank,
        through_numpy,
        through_a_vector,
        under_inference_mode,
        inside_summon,
        by_loading,
        by_apply,
        by_casting,
        moved_to_shared_memory,
    ],
)
@distributed
def test_changed_weights_are_used_at_once(change):
    def script(model):
        seen = []
        for before in torch.inference_mode, torch.enable_grad, torch.no_grad:
            with before():
                model(batch())
            change(model)
            seen += [model.blocks[1](batch()).detach(), predict(model)]
        train(model, steps=1)
        return seen

    same_script(script)
    same_script(script, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, transports=["p2p"], modes=ORIG)


@distributed
def test_changed_weights_reach_the_low_precision_copy():
    def check(plain, model):
        for _ in range(2):
            model(batch())
            in_place_through_data(plain), in_place_through_data(model)
            want = copy.deepcopy(plain).bfloat16()(batch(step=9, dtype=torch.bfloat16))
            torch.testing.assert_close(predict(model), want, rtol=0, atol=0)

    for_each_setting(check, mixed_precision=MixedPrecision(torch.bfloat16))


@distributed
def test_average_swapped_in_for_evaluation_and_out_again():
    def script(model):
        params, seen = list(model.parameters()), []
        shadows = [param.detach().clone() for param in params]

        def swap():
            for param, shadow in zip(params, shadows, strict=True):
                param.data, shadow.data = shadow.data, param.data

        for _ in range(3):
            train(model, steps=1)
            torch._foreach_lerp_(shadows, [param.data for param in params], 0.5)
            swap()
            seen += [model.state_dict()["head.weight"].clone(), predict(model)]
            swap()
        return seen

    same_script(script)


@distributed
def test_autocast_serves_no_stale_weights_across_steps():
    def check(plain, model):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            want = train(plain, lambda model, step: (backward(model, step), predict(model))[1])
        with torch.autocast("cpu", torch.bfloat16):
            got = train(model, lambda model, step: (backward(model, step), predict(model))[1])
        torch.testing.assert_close(got, want)

    for_each_setting(check)


@distributed
def test_module_copied_inside_summon_is_plain_and_independent():
    def script(model):
        with FSDP.summon_full_params(model):
            teacher = copy.deepcopy(model.module if isinstance(model, FSDP) else model)
        train(model, steps=1)
        train(teacher, steps=2)
        return teacher.state_dict(), len(list(teacher.head.parameters()))

    same_script(script, auto_wrap_policy=None)


@distributed
def test_data_loader_with_forked_workers():
    def script(model):
        data = torch.randn(6, 5, WIDTH)
        loader = torch.utils.data.DataLoader(data, None, num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        train(model, lambda model, step: model(next(batches)).square().mean().backward())

    same_script(script, modes=ORIG)


class Referring(Net):
    """Reaches weights through plain containers, and reads an attribute of one."""

    def __init__(self):
        super().__init__()
        self.listed, self.named = [self.head.weight], {"stem": self.stem.bias}
        self.head.bias.gain = 0.5

    def forward(self, x):
        out = super().forward(x + self.named["stem"]) + self.listed[0].sum(1)
        return out * getattr(self.head.bias, "gain", 1)


@distributed
def test_references_to_parameters_and_attributes_on_them():
    same_training(make=Referring)


@distributed
def test_wrapping_under_inference_mode():
    for orig in False, True:
        plain, net = seeded(), seeded()
        with torch.inference_mode():
            model = shard(net, use_orig_params=orig, transport="p2p")
        trains_on(plain, model)
