"""An optimizer's own `state_dict`, and the files that earlier releases wrote with `torch.save`."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import (
    assert_resumes,
    assert_same_optim_state,
    by_name,
    fresh,
    other,
    through_a_file,
    train,
    trained,
    trained_plain,
)
from common import WIDTH, MixedNet, Net, assert_same_params, both_modes, seeded, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import PieceTensor, StateDictType
from fsdp_flat.optim import step_in_backward
from fsdp_flat.testing import distributed

#: What version 0.3.0 wrote on two ranks, of `trained(small)` and of `seeded(two_layers)`.
OLD = Path(__file__).parent / "data" / "saved_by_0_3_0"


def small():
    return nn.Sequential(nn.Linear(WIDTH, 3), nn.Tanh(), nn.Linear(3, 2))


def two_layers():
    return nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 2))


def holds_plain_tensors(optimizer):
    return all(type(value) is torch.Tensor for state in optimizer.state.values() for value in state.values())


@both_modes
@distributed
def test_files_of_version_0_3_0_load(use_orig_params):
    saved = torch.load(OLD / f"rank_{dist.get_rank()}.pth")["orig" if use_orig_params else "flat"]
    for name, raw in ("sharded", False), ("local", False), ("sharded", True):
        (model, optimizer), (weights, state) = fresh(small, use_orig_params=use_orig_params), saved[name]
        state = copy.deepcopy(saved["raw"] if raw else state)
        with FSDP.state_dict_type(model, StateDictType[f"{name.upper()}_STATE_DICT"]):
            model.load_state_dict(weights)
            optimizer.load_state_dict(
                state if raw else FSDP.optim_state_dict_to_load(model, optimizer, state)
            )
        plain = train(*trained_plain(small), [2])
        assert_same_params(train(model, optimizer, [2])[0], plain[0])
        assert_same_optim_state(FSDP.optim_state_dict(model, optimizer), by_name(*plain))


@distributed
def test_tensor_parallel_files_of_version_0_3_0_load():
    mesh, net = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")), other(two_layers)
    parallelize_module(net, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    model = FSDP(net, device_mesh=mesh["dp"], use_orig_params=True)
    with pytest.raises(RuntimeError, match="another tensor-parallel rank"):
        model.load_state_dict(torch.load(OLD / f"tensor_parallel_rank_{1 - dist.get_rank()}.pth"))
    model.load_state_dict(torch.load(OLD / f"tensor_parallel_rank_{dist.get_rank()}.pth"))
    assert_close(model.state_dict(), seeded(two_layers).state_dict(), rtol=0, atol=0)


@both_modes
@pytest.mark.parametrize("first_use", ["step", "dcp", "step_in_backward"])
@distributed
def test_a_new_optimizer_resumes_from_its_ranks_file(use_orig_params, first_use, tmp_path):
    first, second = (
        trained(MixedNet, use_orig_params=use_orig_params),
        fresh(MixedNet, use_orig_params=use_orig_params),
    )
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(through_a_file(first[1].state_dict()))
    if first_use == "dcp":
        dcp.save({"optimizer": second[1]}, checkpoint_id=tmp_path)
        second = train(*fresh(MixedNet, use_orig_params=use_orig_params))
        second[0].load_state_dict(first[0].state_dict())
        dcp.load({"optimizer": second[1]}, checkpoint_id=tmp_path)
    elif first_use == "step_in_backward":
        step_in_backward(*second)
    train(*first, [2]), train(*second, [2])
    assert holds_plain_tensors(second[1])
    assert_resumes(first, second)


@distributed
def test_loaded_state_works_with_its_parameter_before_the_first_step():
    first, (model, optimizer) = trained(Net, use_orig_params=True), fresh(Net, use_orig_params=True)
    optimizer.load_state_dict(through_a_file(first[1].state_dict()))
    for old, new in zip(first[0].parameters(), model.parameters(), strict=True):
        if new.numel():
            got = torch.zeros_like(new.to_local()).lerp_(optimizer.state[new]["exp_avg"], 1)
            assert_close(got, first[1].state[old]["exp_avg"])


@distributed
def test_another_ranks_file_is_refused_before_a_weight_changes():
    first, (model, optimizer), files = trained(Net), fresh(Net), [None, None]
    dist.all_gather_object(files, first[1].state_dict())
    with pytest.raises(ValueError, match="comes from another rank"):
        first[1].load_state_dict(files[1 - dist.get_rank()])
    optimizer.load_state_dict(files[1 - dist.get_rank()])
    with pytest.raises(ValueError, match="comes from another rank"):
        train(model, optimizer)
    assert_same_params(model, other(Net), rtol=0, atol=0)


@distributed
def test_state_that_was_converted_without_the_optimizer_stays_marked():
    model, optimizer = fresh(Net)
    optimizer.load_state_dict(FSDP.shard_full_optim_state_dict(by_name(*trained_plain(Net)), model))
    assert isinstance(optimizer.state_dict()["state"][0]["exp_avg"], PieceTensor)


@distributed(world_size=3)
def test_an_empty_piece_has_no_state():
    model, optimizer = trained(Net, use_orig_params=True)
    filled = {at for at, param in enumerate(model.parameters()) if param.numel()}
    assert optimizer.state_dict()["state"].keys() == filled != set(range(len(list(model.parameters()))))
    FSDP.optim_state_dict_to_load(model, optimizer, by_name(*trained_plain(Net)), load_directly=True)
    assert len(optimizer.state) == len(filled)
    assert_same_optim_state(FSDP.optim_state_dict(model, optimizer), by_name(*trained_plain(Net)))


@both_modes
@distributed
def test_raw_state_can_be_compared(use_orig_params):
    optimizer = trained(Net, use_orig_params=use_orig_params)[1]
    read = through_a_file(optimizer.state_dict())["state"]
    assert_close(read, optimizer.state_dict()["state"])
    for key, state in optimizer.state_dict()["state"].items():
        assert torch.allclose(read[key]["exp_avg"], state["exp_avg"])
        assert not torch.allclose(read[key]["exp_avg"].add_(1), state["exp_avg"])
    with pytest.raises(RuntimeError, match="exp_avg"):  # torch's own message would need the whole tensors
        assert_close(read, optimizer.state_dict()["state"])


@both_modes
@distributed
def test_state_without_its_groups_keeps_the_new_learning_rate(use_orig_params):
    model, old = trained(Net, use_orig_params=use_orig_params)
    new = torch.optim.AdamW(model.parameters(), lr=0.5)
    moments = FSDP.optim_state_dict(model, old, {"state": old.state_dict()["state"]})
    new.load_state_dict(new.state_dict() | FSDP.optim_state_dict_to_load(model, new, moments))
    assert new.param_groups[0]["lr"] == 0.5
    assert holds_plain_tensors(new)
    assert_close(FSDP.optim_state_dict(model, new)["state"], by_name(*trained_plain(Net))["state"])


@distributed
def test_a_layer_outside_all_units_may_be_new():
    model = nn.Sequential(shard(seeded()))
    saved = FSDP.optim_state_dict(*train(model, torch.optim.Adam(model.parameters())))
    optimizer = torch.optim.Adam(model.append(nn.Linear(3, 1, bias=False)).parameters())
    with pytest.warns(UserWarning, match=r"no `1\.weight`, which starts afresh"):
        FSDP.optim_state_dict_to_load(model, optimizer, saved, load_directly=True)
    assert_close(FSDP.optim_state_dict(model, optimizer)["state"], saved["state"])


@both_modes
@distributed
def test_ranks_may_list_parameters_in_different_orders(use_orig_params):
    def own_order(model):
        return torch.optim.AdamW(list(model.parameters())[:: -1 if dist.get_rank() else 1], lr=0.01)

    first, second = (
        trained(Net, own_order, use_orig_params=use_orig_params),
        fresh(Net, own_order, use_orig_params=use_orig_params),
    )
    with FSDP.state_dict_type(first[0], StateDictType.SHARDED_STATE_DICT):
        state = FSDP.optim_state_dict(*first)
    assert list(state["state"]) == list(seeded().state_dict())
    FSDP.optim_state_dict_to_load(*second, state, load_directly=True)
    assert_same_optim_state(FSDP.optim_state_dict(*second), by_name(*trained_plain(Net)))
