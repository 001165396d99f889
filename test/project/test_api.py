"""Our public names and signatures next to FSDP1's, and the wrapper's stand-in for its module."""

import dataclasses
import enum
import importlib
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from common import Block, Net, assert_same_grads, backward_both, batch, pair, shard
from torch import nn

import fsdp_flat
from fsdp_flat import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed

MODULES = ["", ".api", ".wrap", ".fully_sharded_data_parallel", ".sharded_grad_scaler"]


def public_names(module):
    """FSDP1's names in one of torch's modules. The package exports FSDP2's too."""
    names = getattr(module, "__all__", ["ShardedGradScaler"])  # that class's module lists none
    return [name for name in names if not hasattr(torch_fsdp._fully_shard, name)]


def assert_takes_the_same_arguments(ours, theirs):
    def arguments(function):
        return [
            (p.name, p.kind, p.default.name if isinstance(p.default, enum.Enum) else p.default)
            for p in inspect.signature(function).parameters.values()
        ]

    mine, expected = arguments(ours), arguments(theirs)
    if inspect.Parameter.VAR_POSITIONAL in [kind for _, kind, _ in expected]:
        return  # it passes everything on, so only its name can be compared
    assert mine[: len(expected)] == expected
    assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in mine[len(expected) :])


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_of_fsdp1(path):
    ours, theirs = (importlib.import_module(root + path) for root in ("fsdp_flat", "torch.distributed.fsdp"))
    assert set(public_names(theirs)) <= set(ours.__all__)
    for name in public_names(theirs):
        mine, expected = getattr(ours, name), getattr(theirs, name)
        assert mine.__module__.startswith("fsdp_flat")
        if isinstance(expected, enum.EnumMeta):
            assert [(each.name, each.value) for each in mine] == [
                (each.name, each.value) for each in expected
            ]
        else:
            assert dataclasses.is_dataclass(mine) == dataclasses.is_dataclass(expected)
            assert_takes_the_same_arguments(mine, expected)


@pytest.mark.parametrize("name", [n for n in vars(torch_fsdp.FullyShardedDataParallel) if n[0] != "_"])
def test_every_public_method_of_the_wrapper(name):
    ours, theirs = (inspect.getattr_static(cls, name) for cls in (FSDP, torch_fsdp.FullyShardedDataParallel))
    assert type(ours) is type(theirs)
    if not isinstance(theirs, property):
        assert_takes_the_same_arguments(
            getattr(FSDP, name), getattr(torch_fsdp.FullyShardedDataParallel, name)
        )


def test_what_scripts_import_from_the_wrappers_module():
    ours, theirs = fsdp_flat.fully_sharded_data_parallel, torch_fsdp.fully_sharded_data_parallel
    assert {name for name in torch_fsdp.api.__all__ if hasattr(theirs, name)} <= set(ours.__all__)
    for name in "FLAT_PARAM", "FSDP_WRAPPED_MODULE", "FSDP_PREFIX":
        assert getattr(ours, name) == getattr(theirs, name)


@distributed
def test_the_wrappers_attributes():
    net = Net()
    net.rank = "the module's own"
    model = FSDP(net)
    assert model.module is model._fsdp_wrapped_module is net
    assert (model.rank, model.world_size, model.process_group) == (dist.get_rank(), 2, dist.group.WORLD)
    assert net.rank == "the module's own"
    assert model.compute_device == torch.device("cpu")
    assert model.sharding_strategy is ShardingStrategy.FULL_SHARD
    assert (model.cpu_offload, model.mixed_precision) == (CPUOffload(), MixedPrecision())
    assert (model.backward_prefetch, model.forward_prefetch) == (BackwardPrefetch.BACKWARD_PRE, False)
    [flat_param] = model.parameters()
    assert isinstance(flat_param, fsdp_flat.FlatParameter)
    assert flat_param is model._flat_param is model.params[0]
    assert model.head is net.head
    with pytest.raises(AttributeError, match="missing"):
        _ = model.missing


@distributed
def test_indexing_and_the_units_of_a_model():
    inner = shard(nn.Sequential(Block(), nn.Tanh(), Block()))
    holder = nn.ModuleList([inner, FSDP(Block())])
    assert FSDP.fsdp_modules(holder) == [inner, inner[0], inner[2], holder[1]]
    assert FSDP.fsdp_modules(holder, root_only=True) == [inner, holder[1]]
    assert [each.check_is_root() for each in (inner, inner[0])] == [True, False]
    assert not inner.eval()[0].module.training


@distributed
def test_replacing_a_parameter_its_data_or_its_gradient_takes_effect():
    plain, model = pair(use_orig_params=True)
    for each in plain, model:
        each.head.weight.data = torch.ones_like(each.head.weight)
        each.stem.bias = nn.Parameter(torch.zeros_like(each.stem.bias))
        each.head.bias.grad = torch.ones_like(each.head.bias)
    torch.testing.assert_close(model(batch()), plain(batch()))
    assert all(param._fsdp_flattened for param in model.parameters())  # Prodigy looks for FSDP1's mark
    backward_both(plain, model)
    assert_same_grads(model, plain)
