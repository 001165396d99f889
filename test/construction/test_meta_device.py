"""The start from the meta device."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from common import (
    WIDTH,
    Block,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    both_modes,
    loss,
    shard,
    whole_params,
)
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import assert_matches_plain, distributed


def on_meta(make):
    with torch.device("meta"):
        return make()


def to_empty(module):
    module.to_empty(device="cpu", recurse=False)


@both_modes
@pytest.mark.parametrize("init", [to_empty, lambda m: m.to_empty(device="cpu")], ids=["own", "recursive"])
@distributed(world_size=3)
def test_only_the_first_rank_has_values(init, use_orig_params):
    for make in TiedNet, MixedNet:
        first = dist.get_rank() == 0

        def wrap(module, make=make, first=first):
            return shard(
                module if first else on_meta(make),
                param_init_fn=None if first else init,
                sync_module_states=True,
                use_orig_params=use_orig_params,
            )

        assert_matches_plain(make, loss, wrap=wrap)


@both_modes
@distributed(world_size=3)
def test_reset_parameters_gives_the_plain_models_values(use_orig_params):
    def make():
        return nn.Sequential(Block(), Block(), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3))

    def wrap(_):
        torch.manual_seed(0)
        return shard(on_meta(make), use_orig_params=use_orig_params)

    assert_matches_plain(make, loss, wrap=wrap)


@distributed
def test_a_parent_has_the_last_word_on_its_children():
    model = FSDP(on_meta(functools.partial(nn.MultiheadAttention, 8, 2)))
    assert not whole_params(model)["out_proj.bias"].any()


@both_modes
@distributed(world_size=3)
def test_ties_and_frozen_parameters_survive(use_orig_params):
    def make():
        net = TiedNet()
        net.head.bias.requires_grad_(False)
        return net

    def init(module):
        to_empty(module)
        for param in module.parameters(recurse=False):
            param.normal_(std=0.3)

    for param_init_fn in None, init:
        plain = make()
        model = shard(on_meta(make), param_init_fn=param_init_fn, use_orig_params=use_orig_params)
        plain.load_state_dict(model.state_dict())
        backward_both(plain, model)
        assert_same_params(model, plain)
        assert_same_grads(model, plain)


@distributed
def test_a_tied_buffer_stays_tied_and_existing_values_stay():
    net = on_meta(lambda: nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)))
    net[1].running_var = net[0].running_var
    net[0].bias = nn.Parameter(torch.full((3,), 0.5))
    state = FSDP(net).state_dict()
    assert net[1].running_var is net[0].running_var
    assert (state["0.bias"].tolist(), state["0.weight"].tolist()) == ([0.5] * 3, [1.0] * 3)


@distributed
def test_param_init_fn_may_replace_parameters():
    def init(module):
        module.weight, module.bias = nn.Parameter(torch.ones(2, 3)), nn.Parameter(torch.ones(2))

    module = on_meta(lambda: nn.Linear(3, 2))
    module.bias = nn.Parameter(torch.zeros(2))
    assert all(param.eq(1).all() for param in whole_params(FSDP(module, param_init_fn=init)).values())


@distributed
def test_an_initialisation_that_goes_wrong_is_reported():
    def tie(module):
        module.to_empty(device="cpu")
        if isinstance(module, nn.Sequential):
            module[1].weight = module[0].weight

    def make():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    with pytest.raises(RuntimeError, match="left a tensor of a Linear on the meta device"):
        FSDP(on_meta(make), param_init_fn=lambda module: None)
    with pytest.raises(RuntimeError, match="Tie them before wrapping"):
        FSDP(on_meta(make), param_init_fn=tie)
    forgetful = on_meta(make)
    forgetful[0].register_buffer("frequencies", torch.empty(4, device="meta"))
    with warnings.catch_warnings(record=True) as caught:
        FSDP(forgetful)
    assert ["`frequencies` no values" in str(each.message) for each in caught] == [True]


@both_modes
@distributed
def test_an_initialisation_reaches_inner_units_rightly_only_through_apply(use_orig_params):
    def fill(module, recurse=False):
        for param in module.parameters(recurse):
            nn.init.constant_(param, 0.5)

    def through_apply(module):
        if isinstance(module, Net | Block):
            module.to_empty(device="cpu")
        if isinstance(module, Net):
            module.apply(fill)

    def directly(module):
        to_empty(module)
        fill(module, recurse=True)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = shard(on_meta(Net), param_init_fn=through_apply, use_orig_params=use_orig_params)
    assert all(param.eq(0.5).all() for param in whole_params(model).values())
    with pytest.warns(UserWarning, match="sharded already"):
        shard(on_meta(Net), param_init_fn=directly, use_orig_params=use_orig_params)


@pytest.mark.parametrize(
    ("relayed", "error"),
    [
        (FileNotFoundError, FileNotFoundError("no weights")),
        (RuntimeError, UnicodeDecodeError("", b"", 0, 0, "")),
    ],
)
@distributed
def test_an_initialisation_that_fails_on_one_rank_raises_on_all(relayed, error):
    def init(module):
        to_empty(module)
        if dist.get_rank() == 1:
            raise error

    with pytest.raises(type(error) if dist.get_rank() else relayed) as caught:
        shard(on_meta(Net), param_init_fn=init)
    assert str(caught.value) == (str(error) if dist.get_rank() else f"On rank 1: {error}")
