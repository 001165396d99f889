"""Tensor-parallel `DTensor` parameters on a 2-D mesh, against the plain model."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import Block, Net, loss, seeded, shard
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import fsdp_flat
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, StateDictType
from fsdp_flat.optim import Muon
from fsdp_flat.testing import distributed


def grid(data_parallel=2):
    shape = data_parallel, dist.get_world_size() // data_parallel
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


def parallel(module, mesh):
    """The 11 hidden units of each block are split unevenly. Its norm stays a plain tensor."""
    for block in module.blocks:
        styles = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tp"], styles)
    return module


def wrapped(mesh, make=Net, **options):
    return shard(parallel(seeded(make), mesh), device_mesh=mesh["dp"], **options)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def backward(plain, model, mesh, step=0):
    size = mesh["dp"].size()
    (sum(loss(plain, rank, step) for rank in range(size)) / size).backward()
    loss(model, mesh["dp"].get_local_rank(), step).backward()


def train(plain, model, optimizers, mesh, steps=range(2)):
    for step in steps:
        backward(plain, model, mesh, step)
        for limit, order in (1e9, 0), (0.2, float("inf")), (0.3, 2):
            expected = nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
            torch.testing.assert_close(model.clip_grad_norm_(limit, order), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Recomputed(Net):
    def forward(self, x):
        first, second, third = self.blocks
        x = checkpoint(first, self.stem(x), use_reentrant=False)
        return self.head(third(checkpoint(second, x, use_reentrant=True)))


@pytest.mark.parametrize(
    ("data_parallel", "make", "options"),
    [
        (2, Net, {"transport": "shm", "use_orig_params": True}),
        (2, Recomputed, {"transport": "p2p"}),
        (2, Recomputed, {"transport": "collective", "use_orig_params": True, "auto_wrap_policy": None}),
        (1, Net, {"use_orig_params": True}),
    ],
)
@distributed(4)
def test_training_and_clipping(data_parallel, make, options):
    mesh = grid(data_parallel)
    plain, model = seeded(make), wrapped(mesh, make, **options)
    train(plain, model, [adam(plain), adam(model)], mesh)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            torch.testing.assert_close(loss(model, 0), loss(plain, 0))


@distributed(4)
def test_sequence_parallel_norms_and_mixed_precision():
    mesh = grid()

    def make():
        return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4))

    styles = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    for dtype, tolerance in (None, 1e-5), (torch.bfloat16, 0.05):
        plain, x = seeded(make), torch.randn(2, 4, 6)
        module = parallelize_module(seeded(make), mesh["tp"], styles)
        model = FSDP(module, device_mesh=mesh["dp"], mixed_precision=MixedPrecision(dtype))
        plain(x).square().mean().backward()
        model(x[mesh["dp"].get_local_rank()].chunk(2)[mesh["tp"].get_local_rank()]).square().mean().backward()
        with FSDP.summon_full_params(model, with_grads=True):
            grads = [param.grad.full_tensor() for param in model.parameters()]
        torch.testing.assert_close(
            grads, [p.grad for p in plain.parameters()], atol=tolerance, rtol=tolerance
        )


@distributed(4)
def test_the_graph_holds_no_gathered_weights():
    model = wrapped(grid(), transport="p2p")
    addresses = set()
    for block in model.blocks:
        block.up.register_forward_pre_hook(lambda up, _: addresses.add(up.weight.to_local().data_ptr()))
    loss(model, 0)
    assert len(addresses) < len(model.blocks)


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(4)
def test_summon_shows_dtensors_and_keeps_edits(use_orig_params):
    mesh = grid()
    plain, model = seeded(), wrapped(mesh, use_orig_params=use_orig_params)
    backward(plain, model, mesh)
    with FSDP.summon_full_params(model):
        torch.testing.assert_close(loss(model, 0), loss(plain, 0))
    with FSDP.summon_full_params(model, with_grads=True), torch.no_grad():
        ours, theirs = model.blocks[1].up.weight, plain.blocks[1].up.weight
        assert isinstance(ours, DTensor) and ours.placements == (Shard(0),)
        torch.testing.assert_close((ours.full_tensor(), ours.grad.full_tensor()), (theirs, theirs.grad))
        for weight in ours, theirs:
            weight.mul_(2)
            weight.grad = weight.grad * 3
    for each in plain, model:
        torch.optim.SGD(each.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@distributed(4)
def test_a_start_on_the_meta_device_with_other_seeds_gives_the_first_ranks_model():
    mesh = grid()
    with torch.device("meta"):
        modules = parallel(Net(), mesh), Net()
    states = []
    for module, given in zip(modules, (mesh["dp"], None), strict=True):
        torch.manual_seed(dist.get_rank())
        states.append(shard(module, device_mesh=given).state_dict())
    torch.testing.assert_close(*states)


def through_full_dicts(folder, old, old_optimizer, new, new_optimizer):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, state = fsdp_flat.get_state_dict(old, old_optimizer, options=options)
    assert bool(weights) == bool(state) == (dist.get_rank() == 0)
    options.broadcast_from_rank0 = True
    fsdp_flat.set_state_dict(
        new, new_optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


def through_dcp(folder, old, old_optimizer, new, new_optimizer):
    with FSDP.state_dict_type(old, StateDictType.SHARDED_STATE_DICT):
        dcp.save(
            {"m": old.state_dict(), "o": FSDP.optim_state_dict(old, old_optimizer)}, checkpoint_id=folder
        )
    weights, state = fsdp_flat.get_state_dict(new, new_optimizer)
    dcp.load({"m": weights, "o": state}, checkpoint_id=folder)
    fsdp_flat.set_state_dict(new, new_optimizer, model_state_dict=weights, optim_state_dict=state)


def through_a_folder(folder, old, old_optimizer, new, new_optimizer):
    fsdp_flat.save_checkpoint(folder, old, old_optimizer)
    fsdp_flat.load_checkpoint(folder, new, new_optimizer)


@pytest.mark.parametrize("carry", [through_full_dicts, through_dcp, through_a_folder])
@distributed(4)
def test_a_run_resumes_on_other_meshes(carry, tmp_path):
    mesh = grid()
    plain, model = seeded(), wrapped(mesh, use_orig_params=True)
    theirs, ours = adam(plain), adam(model)
    train(plain, model, [theirs, ours], mesh, [0])
    for step, data_parallel in enumerate([1, 4, 2], start=1):
        mesh = grid(data_parallel)
        new = wrapped(mesh, use_orig_params=data_parallel == 1)
        optimizer = adam(new)
        carry(tmp_path / str(step), model, ours, new, optimizer)
        model, ours = new, optimizer
        train(plain, model, [theirs, ours], mesh, [step])


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(4)
def test_sharded_values_are_each_ranks_own(use_orig_params, tmp_path):
    mesh = grid()
    plain, model = seeded(), wrapped(mesh, use_orig_params=use_orig_params)
    theirs, ours = adam(plain), adam(model)
    train(plain, model, [theirs, ours], mesh, [0])
    weights = fsdp_flat.get_model_state_dict(model)
    torch.testing.assert_close(
        {key: value.full_tensor() for key, value in weights.items()}, dict(plain.state_dict())
    )
    file = io.BytesIO()
    torch.save((copy.deepcopy(weights), ours.state_dict()), file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = wrapped(mesh, use_orig_params=use_orig_params)
    ours = adam(model)
    model.load_state_dict(weights)
    ours.load_state_dict(state)
    train(plain, model, [theirs, ours], mesh, [1])

    neighbours = [None, None]
    dist.all_gather_object(neighbours, (weights, state), mesh["tp"].get_group())
    with pytest.raises(RuntimeError, match="another tensor-parallel rank"):
        model.load_state_dict(neighbours[0][0])
    with pytest.raises(ValueError, match="another tensor-parallel rank"):
        ours.load_state_dict(neighbours[1 - mesh["tp"].get_local_rank()][1])
    model.load_state_dict({key: distribute_tensor(v, mesh) for key, v in seeded().state_dict().items()})
    torch.testing.assert_close(model.state_dict(), seeded().state_dict())
    if not use_orig_params:
        with pytest.raises(dcp.CheckpointException, match="DCP would take for copies"):
            dcp.save(ours.state_dict(), checkpoint_id=tmp_path)


class Clamping(Block):
    def forward(self, x):
        with torch.no_grad():
            self.down.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


@distributed(4)
def test_refusals():
    mesh = grid()
    module = parallel(seeded(), mesh)
    early = adam(module)
    with pytest.raises(ValueError, match=r'device_mesh=mesh\["dp"\]'):
        shard(module)
    module.lazy = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="lazy module"):
        shard(module, device_mesh=mesh["dp"])
    assert isinstance(module.blocks[0].up.weight, DTensor)
    del module.lazy
    model = shard(module, device_mesh=mesh["dp"], use_orig_params=True)
    with pytest.raises(RuntimeError, match="Build it after wrapping"):
        early.step()
    with pytest.raises(ValueError, match="split among tensor-parallel ranks"):
        Muon([model.blocks[0].up.weight])
    module = seeded()
    module.blocks[1] = Clamping()
    with pytest.raises(RuntimeError, match="modified its own parameters"):
        loss(shard(parallel(module, mesh), device_mesh=mesh["dp"]), 0)


@distributed(4)
def test_compiled_blocks():
    mesh = grid()
    plain, module = seeded(), parallel(seeded(), mesh)
    for block in module.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    model = shard(module, device_mesh=mesh["dp"], transport="p2p", use_orig_params=True)
    train(plain, model, [adam(plain), adam(model)], mesh)
