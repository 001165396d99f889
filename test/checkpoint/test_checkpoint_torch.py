"""Sharded checkpoints through `torch.distributed.checkpoint`, to and from torch's own models."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as theirs
from checkpointing import (
    adamw,
    assert_resumes,
    assert_same_optim_state,
    assert_same_snapshot,
    by_name,
    fresh,
    other,
    snapshot,
    train,
    trained,
    trained_plain,
)
from common import Block, MixedNet, Net, TiedNet, loss, seeded, shard
from torch.distributed.checkpoint.format_utils import BroadcastingTorchSaveReader, DynamicMetaLoadPlanner
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing import assert_close

import fsdp_flat.checkpoint as ours
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardedError, ShardedStateDictConfig, ShardingStrategy, StateDictType
from fsdp_flat._patches import fsdp1 as redirection
from fsdp_flat._patches import module_loading
from fsdp_flat.checkpoint import StateDictOptions
from fsdp_flat.testing import distributed, run

SHARDED = StateDictType.SHARDED_STATE_DICT
FAMILIES = pytest.mark.parametrize(
    ("family", "orig"), [(ours, False), (ours, True), (theirs, True)], ids=["flat", "orig", "torch"]
)


def save(family, folder, model, optimizer, **options):
    weights, state = family.get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(family, folder, model, optimizer, **options):
    chosen = StateDictOptions(**options)
    weights, state = family.get_state_dict(model, optimizer, options=chosen)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    family.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=chosen)
    return model, optimizer


@FAMILIES
@pytest.mark.parametrize("make", [TiedNet, MixedNet])
def test_from_three_ranks_to_two_under_another_policy(family, orig, make, tmp_path):
    def first():
        pair = trained(make, use_orig_params=orig)
        save(family, tmp_path, *pair)
        return snapshot(*pair)

    def second(want):
        pair = load(family, tmp_path, *fresh(make, use_orig_params=orig, auto_wrap_policy=None))
        assert_same_snapshot(snapshot(*pair), want)
        train(*pair)

    run(second, 2, args=run(first, 3)[:1])


def fsdp1(net, **options):
    policy = ModuleWrapPolicy([Block])
    return FSDP1(net, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def fsdp2(net):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *net.blocks, net:
        fully_shard(module, mesh=mesh)
    return net


def fsdp1_on_a_mesh(net):
    return fsdp1(net, use_orig_params=True, device_mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda net: net, fsdp1_on_a_mesh, fsdp2], ids=["plain", "FSDP1", "FSDP2"])
@distributed
def test_to_and_from_torchs_models(wrap, tmp_path):
    first = trained(Net)
    save(ours, tmp_path / "ours", *first)
    ours.save_checkpoint(tmp_path / "one line", *first)
    for folder in "ours", "one line":
        model = wrap(other(Net))
        model, optimizer = load(theirs, tmp_path / folder, model, adamw(model))
        assert_close(loss(model), loss(first[0]))
    save(theirs, tmp_path / "theirs", model, optimizer)
    assert_resumes(first, load(ours, tmp_path / "theirs", *fresh(Net)))


@pytest.mark.filterwarnings("ignore")
@distributed
def test_fsdp1s_older_recipe(tmp_path):
    first, (model, optimizer) = trained(Net), fresh(Net)
    with FSDP.state_dict_type(first[0], SHARDED), FSDP.state_dict_type(model, SHARDED):
        dcp.save(
            {"model": first[0].state_dict(), "optim": FSDP.optim_state_dict(*first)}, checkpoint_id=tmp_path
        )
        weights = model.state_dict()
        dcp.load({"model": weights}, checkpoint_id=tmp_path)
        model.load_state_dict(weights)
        state = load_sharded_optimizer_state_dict(weights, "optim", dcp.FileSystemReader(tmp_path))
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["optim"]))
    assert_resumes(first, (model, optimizer))


@FAMILIES
@pytest.mark.parametrize("with_writer", [False, True])
@distributed
def test_async_save_keeps_the_state_of_its_call(family, orig, with_writer, tmp_path):
    first, group = trained(MixedNet, use_orig_params=orig), dist.new_group()
    want, state = (
        snapshot(*first),
        dict(zip(["model", "optimizer"], family.get_state_dict(*first), strict=True)),
    )
    where = {"storage_writer": dcp.FileSystemWriter(tmp_path)} if with_writer else {"checkpoint_id": tmp_path}
    saving = dcp.async_save(state, process_group=group, **where)
    train(*first)
    saving.result()
    assert_same_snapshot(snapshot(*load(family, tmp_path, *fresh(MixedNet, use_orig_params=orig))), want)


@distributed(world_size=4)
def test_hybrid_sharding(tmp_path):
    shards, replicas = (
        [dist.new_group(ranks) for ranks in lists] for lists in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    groups = shards[dist.get_rank() // 2], replicas[dist.get_rank() % 2]
    options = {"process_group": groups, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    first = trained(MixedNet, **options)
    save(ours, tmp_path / "dcp", *first)
    assert_same_snapshot(snapshot(*load(ours, tmp_path / "dcp", *fresh(MixedNet))), snapshot(*first))
    ours.save_checkpoint(tmp_path / "one line", *first)
    second, third = fresh(MixedNet, **options), fresh(MixedNet, **options)
    ours.load_checkpoint(tmp_path / "one line", *second)
    assert_resumes(first, second)
    chosen = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    weights, state = ours.get_state_dict(*first, options=chosen)
    assert bool(weights) == bool(state) == (dist.get_rank() == 0)
    ours.set_state_dict(*third, model_state_dict=weights, optim_state_dict=state, options=chosen)
    assert_resumes(first, third)


@FAMILIES
@distributed(world_size=3)
def test_full_state_dict_option(family, orig):
    first, (plain, plain_optimizer) = trained(MixedNet, use_orig_params=orig), trained_plain(MixedNet)
    weights, state = family.get_state_dict(*first, options=StateDictOptions(full_state_dict=True))
    assert_close(dict(weights), dict(plain.state_dict()))
    assert_same_optim_state(state, by_name(plain, plain_optimizer))
    for broadcast in False, True:
        second = fresh(MixedNet, use_orig_params=orig)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = ({}, {}) if broadcast and dist.get_rank() else (dict(weights), state)
        family.set_model_state_dict(second[0], given[0], options=options)
        family.set_optimizer_state_dict(*second, given[1], options=options)
        group = second[1].param_groups[0]
        group["betas"] = tuple(group["betas"])  # torch's broadcast makes it a list, for any model
        assert_same_snapshot(snapshot(*second), snapshot(*first))


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_torchs_functions_for_the_model_follow_their_options(orig):
    model, first = shard(other(TiedNet), use_orig_params=orig), dist.get_rank() == 0
    assert isinstance(theirs.get_model_state_dict(model)["stem.weight"], ours.PieceTensor)
    want = theirs.get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    on_first = StateDictOptions(full_state_dict=True, cpu_offload=True)
    assert_close(dict(theirs.get_model_state_dict(model, options=on_first)), dict(want) if first else {})
    for broadcast, part in itertools.product([False, True], ["head", ""]):
        given = {key: torch.full_like(want[key], broadcast + len(part)) for key in want if part in key}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast, strict=not part)
        theirs.set_model_state_dict(model, dict(given) if first or not broadcast else {}, options=options)
        want.update(given)
        assert_close(dict(model.state_dict()), dict(want))


@distributed
def test_keys_that_only_one_rank_has_are_refused():
    model = shard(other(Net))
    before = model.state_dict()
    with pytest.raises(RuntimeError, match=r"Only some ranks' state_dict has .stem\.weight"):
        model.load_state_dict({} if dist.get_rank() else seeded().state_dict(), strict=False)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@distributed
def test_torchs_family_saves_flat_parameters_but_refuses_to_load_their_optimizer():
    pair = trained(Net)
    weights, state = theirs.get_state_dict(*pair)
    with pytest.raises(RuntimeError, match="Missing optimizer state for parameter '_flat_param'"):
        theirs.set_optimizer_state_dict(*pair, state)
    with pytest.raises(ShardedError, match=r"fsdp_flat\.checkpoint"):
        theirs.set_optimizer_state_dict(*pair, state, options=StateDictOptions(strict=False))
    with pytest.raises(KeyError, match="_flat_param"):
        theirs.get_model_state_dict(shard(MixedNet()), options=StateDictOptions(ignore_frozen_params=True))
    second = fresh(Net)
    ours.set_state_dict(*second, model_state_dict=weights, optim_state_dict=state)
    assert_resumes(pair, second)


@distributed
def test_torchs_function_leaves_out_frozen_parameters_on_the_first_rank():
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    want = theirs.get_model_state_dict(seeded(MixedNet), options=options)
    got = theirs.get_model_state_dict(shard(seeded(MixedNet), use_orig_params=True), options=options)
    assert_close(got, want)


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_an_optimizer_given_straight_to_dcp_keeps_every_ranks_state(orig, tmp_path):
    first, second = trained(Net, use_orig_params=orig), train(*fresh(Net, use_orig_params=orig))
    dcp.save(dict(zip("mo", first, strict=True)), checkpoint_id=tmp_path)
    dcp.load(dict(zip("mo", second, strict=True)), checkpoint_id=tmp_path)
    assert_resumes(first, second)


@distributed
def test_other_options(tmp_path):
    first = trained(MixedNet)
    weights = ours.get_model_state_dict(first[0], options=StateDictOptions(ignore_frozen_params=True))
    assert weights.keys() == {"offset"} | {
        name for name, p in MixedNet().named_parameters() if p.requires_grad
    }
    assert "order" in ours.set_model_state_dict(first[0], weights, options=StateDictOptions(strict=False))[0]
    options = StateDictOptions(keep_submodule_prefixes=False)
    assert list(ours.get_model_state_dict(first[0], submodules={first[0].head}, options=options)) == [
        "weight",
        "bias",
    ]
    save(ours, tmp_path, *first, flatten_optimizer_state_dict=True)
    assert_resumes(first, load(ours, tmp_path, *fresh(MixedNet), flatten_optimizer_state_dict=True))


@distributed
def test_two_optimizers_and_a_compiled_model(tmp_path):
    def build(net):
        model = shard(net, use_orig_params=True)
        params = list(model.parameters())
        return model, [torch.optim.Adam(params[::2]), torch.optim.SGD(params[1::2], momentum=0.5)]

    (model, optimizers), (second, second_optimizers) = build(seeded()), build(other(Net))
    for optimizer in optimizers:
        train(model, optimizer)
    save(ours, tmp_path, model, optimizers)
    load(ours, tmp_path, torch.compile(second, backend="eager"), second_optimizers)
    for one, two in zip(optimizers, second_optimizers, strict=True):
        assert_same_snapshot(snapshot(second, two), snapshot(model, one))


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD", "Rprop"])
@distributed
def test_a_checkpoint_from_before_the_first_step_resumes(name, tmp_path):
    def make_optimizer(model):
        return getattr(torch.optim, name)(model.parameters(), lr=0.01)

    first = fresh(Net, make_optimizer)
    save(ours, tmp_path, *first)
    assert not first[1].state
    second = load(ours, tmp_path, *train(*fresh(Net, make_optimizer)))
    assert_same_snapshot(snapshot(*train(*second)), snapshot(*train(*first)))


@distributed
def test_the_broadcasting_reader_is_refused_on_all_ranks(tmp_path):
    model, path = shard(other(Net)), tmp_path / f"{dist.get_rank()}.pt"
    torch.save(seeded().state_dict(), path)
    with pytest.raises(dcp.CheckpointException, match="mmap=True"):
        dcp.load(
            ours.get_model_state_dict(model),
            storage_reader=BroadcastingTorchSaveReader(path),
            planner=DynamicMetaLoadPlanner(),
        )
    model.load_state_dict(torch.load(path, mmap=True))
    assert_close(model.state_dict(), seeded().state_dict(), rtol=0, atol=0)


@distributed(world_size=3)
def test_the_safetensors_writer_is_right_or_refused(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, writer = (
        shard(seeded()),
        functools.partial(dcp.HuggingFaceStorageWriter, save_distributed=True, enable_consolidation=True),
    )
    with pytest.raises(dcp.CheckpointException, match="SHARDED_STATE_DICT"):
        dcp.save(ours.get_model_state_dict(model), storage_writer=writer(str(tmp_path / "pieces")))
    for name, config in ("rows", None), ("dtensors", ShardedStateDictConfig(_use_dtensor=True)):
        with FSDP.state_dict_type(model, SHARDED, config):
            dcp.save(model.state_dict(), storage_writer=writer(str(tmp_path / name)))
        files = (safetensors.load_file(path).items() for path in (tmp_path / name).glob("*.safetensors"))
        assert_close(dict(itertools.chain(*files)), dict(seeded().state_dict()), rtol=0, atol=0)
    second = shard(other(Net))
    weights = ours.get_model_state_dict(second)
    dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "rows")))
    second.load_state_dict(weights)
    assert_close(second.state_dict(), seeded().state_dict(), rtol=0, atol=0)


def test_the_patches_name_what_has_changed_in_torch(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda self, state_dict, *, partial=False: None)
    with pytest.raises(RuntimeError, match=r"`module_loading`.*nn\.Module\.load_state_dict"):
        module_loading.install()
    with pytest.raises(RuntimeError, match=r"static methods.*optim_state_dict"):
        redirection._redirect(type("Changed", (), {"fsdp_modules": staticmethod(list)}))
