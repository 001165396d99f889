"""`save_checkpoint` and `load_checkpoint`."""

import functools
import itertools
import os
import pickle
import random
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import adamw, assert_resumes, assert_same_snapshot, fresh, other, snapshot, train, trained
from common import WIDTH, Block, MixedNet, Net, TiedNet, seeded, shard
from torch import nn
from torch.testing import assert_close

import fsdp_flat
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy, load_checkpoint, save_checkpoint
from fsdp_flat.checkpoint import files
from fsdp_flat.testing import distributed, run

FORMAT_1 = Path(__file__).parent / "data" / "checkpoint_format_1"


def noisy():
    """Has random numbers, buffers and an ignored layer, all of which differ between ranks."""
    return nn.Sequential(Block(), nn.Dropout(0.5), nn.BatchNorm1d(WIDTH), Block(), nn.Linear(WIDTH, 2))


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_a_resumed_run_is_equal_bit_for_bit(strategy, orig, tmp_path):
    def build(net):
        model = shard(net, use_orig_params=orig, sharding_strategy=strategy, ignored_modules=[net[4]])
        return model, adamw(model)

    first, second, rank = build(seeded(noisy)), build(other(noisy)), dist.get_rank()
    torch.manual_seed(rank)
    save_checkpoint(tmp_path, *train(*first), extra={"rank": rank, 3: [torch.ones(2), {}]})
    want = snapshot(*train(*first, [2, 3])), random.random()
    assert_close(load_checkpoint(tmp_path, *second), {"rank": rank, 3: [torch.ones(2), {}]})
    assert_same_snapshot(snapshot(*train(*second, [2, 3])), want[0])
    assert random.random() == want[1]


def muon(model):
    return fsdp_flat.optim.Muon([param for param in model.parameters() if param.ndim == 2])


@pytest.mark.parametrize(
    ("make", "make_optimizer", "orig"), [(MixedNet, adamw, False), (TiedNet, adamw, True), (Net, muon, True)]
)
def test_other_world_sizes_and_policies(make, make_optimizer, orig, tmp_path):
    def save():
        pair = trained(make, make_optimizer, use_orig_params=True)
        save_checkpoint(tmp_path, *pair, extra=dist.get_rank())
        return snapshot(*pair)

    def load(want):
        pair = fresh(make, make_optimizer, use_orig_params=orig, auto_wrap_policy=None)
        assert load_checkpoint(tmp_path, *pair) == dist.get_rank() % 2
        assert_same_snapshot(snapshot(*pair), want)
        train(*pair)

    want = run(save, 2)[0]
    for world_size in 1, 3:
        run(load, world_size, args=[want])


@distributed
def test_without_an_optimizer_or_before_its_first_step(tmp_path):
    first, second = fresh(Net), trained(Net)
    save_checkpoint(tmp_path, first[0])
    with pytest.raises(ValueError, match="no optimizer state"):
        load_checkpoint(tmp_path, *second)
    save_checkpoint(str(tmp_path), *first)
    assert load_checkpoint(tmp_path, second[0]) is None
    assert second[1].state
    load_checkpoint(tmp_path, *second)
    assert_resumes(first, second)


def with_head(outputs):
    net = Net()
    net.head = nn.Linear(WIDTH, outputs)
    return net


@distributed
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    pair = trained(Net)
    before = snapshot(*pair)
    for key, make in (
        (r"blocks\.2", lambda: Net(2)),
        (r"blocks\.3", lambda: Net(4)),
        (r"head\.", lambda: with_head(4)),
    ):
        save_checkpoint(tmp_path, *train(*fresh(make)))
        for given in pair, pair[:1]:
            with pytest.raises((RuntimeError, ValueError), match=key):
                load_checkpoint(tmp_path, *given)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(tmp_path / "nowhere", *pair)
    save_checkpoint(tmp_path, *train(*fresh(Net)))
    if dist.get_rank() == 0:
        (path,) = tmp_path.glob("*/__1_0.distcp")
        os.truncate(path, path.stat().st_size - 2000)
    dist.barrier()
    with pytest.raises(RuntimeError, match="Cannot read the checkpoint"):
        load_checkpoint(tmp_path, *pair)
    assert_same_snapshot(snapshot(*pair), before)


@distributed
def test_damage_inside_a_file_is_noticed(tmp_path):
    model = FSDP(nn.Linear(256, 256))
    save_checkpoint(tmp_path, model, extra="a note")
    (path,) = tmp_path.glob("*/__1_0.distcp")
    good, before = path.read_bytes(), model.state_dict()
    for key, at in ("model.weight", len(good) // 2), ("ranks.1", good.index(b"a note")):
        dist.barrier()
        if dist.get_rank() == 0:
            path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        dist.barrier()
        with pytest.raises(RuntimeError, match=f"`{key}` from .*__1_0.distcp: its checksum is wrong"):
            load_checkpoint(tmp_path, model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@distributed
def test_a_full_disk_on_one_rank_raises_on_all_and_keeps_the_last_save(tmp_path):
    pair = trained(Net)
    save_checkpoint(tmp_path, *pair, extra="first")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]) if dist.get_rank() else limits)
    with pytest.raises(RuntimeError, match=r"Cannot write .* on rank 1"):
        save_checkpoint(tmp_path, *pair, extra="second")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_checkpoint(tmp_path, *pair) == "first"
    assert len(list(tmp_path.glob("shards-*"))) == 1


@distributed
def test_replicas_share_the_writing_and_write_each_block_once(tmp_path):
    model = FSDP(
        nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))),
        sharding_strategy=ShardingStrategy.NO_SHARD,
    )
    save_checkpoint(tmp_path, model)
    assert [path.stat().st_size >> 20 for path in tmp_path.glob("*/*.distcp")] == [2, 2]


@distributed
def test_files_that_go_to_the_disk_in_several_parts_load(tmp_path):
    saved, loaded = (FSDP(nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(5)))) for _ in range(2))
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, loaded)
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@distributed
def test_the_wrong_optimizer_is_refused(tmp_path):
    (model, optimizer), (_, another) = trained(Net), trained(Net)
    for call in save_checkpoint, load_checkpoint:
        with pytest.raises(ValueError, match="None of the optimizer's parameters"):
            call(tmp_path, model, another)
    save_checkpoint(
        tmp_path, *train(*fresh(Net, lambda net: torch.optim.SGD(net.parameters(), momentum=0.5)))
    )
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=r"another kind of optimizer, which has .*'momentum'"):
        load_checkpoint(tmp_path, model, optimizer)
    assert_same_snapshot(snapshot(model, optimizer), before)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.warns(UserWarning, match="1 of the optimizer's parameters are not the model's"):
        save_checkpoint(tmp_path, model, optimizer)


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@distributed
def test_no_code_runs_from_the_files(tmp_path):
    model, mark = shard(Net()), tmp_path / "ran"
    with pytest.raises(TypeError, match="extra holds something"):
        save_checkpoint(tmp_path, model, extra=Touch(mark) if dist.get_rank() else None)
    dcp.save({files.HEADER: (1, Touch(mark))}, checkpoint_id=tmp_path / "value")
    if dist.get_rank() == 0:
        index = dcp.FileSystemReader(tmp_path / "value").read_metadata()
        index.storage_meta = None
        (tmp_path / "value" / ".metadata").write_bytes(pickle.dumps(index))
        (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch(mark)))
    dist.barrier()
    with pytest.raises(ValueError, match=r"Path\.touch, and no code is run"):
        load_checkpoint(tmp_path, model)
    with pytest.raises(RuntimeError, match="Weights only load failed"):
        load_checkpoint(tmp_path / "value", model)
    assert not mark.exists()


@distributed
def test_only_its_own_files_are_removed(tmp_path):
    model, folder = shard(Net()), tmp_path / "run"
    save_checkpoint(folder, model)
    (old,) = folder.glob("shards-*")
    dist.barrier()
    mine = {
        folder / "notes.txt",
        folder / "__0_0.distcp",
        old / "notes.txt",
        folder / "shards-0-x" / "__0_0.distcp",
    }
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for _ in range(2):
        save_checkpoint(folder, model)
    others = {path for path in folder.rglob("*") if path.is_file()} ^ mine
    assert sorted(path.name for path in others) == [".metadata", "__0_0.distcp", "__1_0.distcp"]

    dcp.save({"theirs": torch.ones(1)}, checkpoint_id=tmp_path / "theirs")
    with pytest.raises(FileExistsError, match="not written by save_checkpoint"):
        save_checkpoint(tmp_path / "theirs", model)
    with pytest.raises(ValueError, match="one folder"):
        save_checkpoint(tmp_path / str(dist.get_rank()), model)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(victim, tmp_path):
    """The rank dies before its first, second, ... step on the file system, until it has none left."""

    def save(folder, moment):
        model, optimizer = trained(Net)
        save_checkpoint(folder, model, optimizer, extra=0)
        states, steps = [snapshot(model, optimizer)], itertools.count()
        states.append(snapshot(*train(model, optimizer)))
        if dist.get_rank() == 0:
            torch.save(states, folder / "states")

        def die(event, args):
            touches = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and str(
                folder
            ) in str(args[0])
            if (touches or event == "writing") and dist.get_rank() == victim and next(steps) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        def halfway(*args, writes=itertools.count(), save=torch.save):  # noqa: B008
            save(*args)
            if next(writes) == 20:
                sys.audit("writing", "")

        def unsynced(descriptor, sync=os.fsync):
            sys.audit("writing", "")
            sync(descriptor)

        dist.barrier()
        sys.addaudithook(die)
        torch.save, os.fsync = halfway, unsynced
        try:
            save_checkpoint(folder, model, optimizer, extra=1)
        except RuntimeError:
            return "lost a rank"
        return "saved"

    def load_all(folders):
        found, pair = [], fresh(Net)
        for folder in folders:
            found.append(load_checkpoint(folder, *pair))
            assert_same_snapshot(snapshot(*pair), torch.load(folder / "states")[found[-1]])
        save_checkpoint(folders[-2], *pair)
        assert len(list(folders[-2].glob("shards-*"))) == 1
        return found

    folders = []
    for moment in itertools.count():
        folders.append(tmp_path / str(moment))
        if run(save, args=[folders[-1], moment], dies=[victim])[victim] == "saved":
            break
    found = run(load_all, args=[folders])[0]
    assert found == sorted(found) and found[:3] == [0, 0, 0] and found[-1] == 1


def tiny():
    model = FSDP(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


@distributed(world_size=[1, 3])
def test_a_checkpoint_of_format_1_loads():
    """It was saved on 2 ranks, and must never be written anew: each later version has to read it."""
    model, optimizer = tiny()
    saver = dist.get_rank() % 2
    assert load_checkpoint(FORMAT_1, model, optimizer) == {"step": 7, "rank": saver}
    weights, state = snapshot(model, optimizer)
    assert_close(weights["0.weight"], torch.arange(9.0).view(3, 3))
    assert_close(weights["1.running_mean"], torch.full([3], float(saver)))
    assert_close(state["state"]["0.weight"]["momentum_buffer"], -torch.arange(9.0).view(3, 3))
    assert state["param_groups"][0]["lr"] == 0.25


def growth(call):
    """By how many bytes the process's memory peaks during a call."""

    def status(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak memory")
@pytest.mark.parametrize(("transport", "orig"), [("shm", False), ("p2p", True)])
@distributed
def test_memory_bounds(transport, orig, tmp_path):
    import ctypes

    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    layers, unit = 8, 4 * 1024 * 1024

    def build():
        net = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
        policy = fsdp_flat.wrap.ModuleWrapPolicy([nn.Linear])
        model = FSDP(net, auto_wrap_policy=policy, transport=transport, use_orig_params=orig)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        return model, optimizer

    save_checkpoint(tmp_path / "warm", *trained(Net))
    load_checkpoint(tmp_path / "warm", *fresh(Net))
    pair, shard_bytes = build(), layers * unit // 2
    assert growth(functools.partial(save_checkpoint, tmp_path / "big", *pair)) < unit
    # A shard of the weights and one of the momentum are read, half a unit at a time.
    load = functools.partial(load_checkpoint, tmp_path / "big", *pair)
    assert shard_bytes < growth(load) < 2 * shard_bytes + 0.75 * unit
    configs = (
        fsdp_flat.FullStateDictConfig(rank0_only=True),
        fsdp_flat.FullOptimStateDictConfig(rank0_only=True),
    )
    with FSDP.state_dict_type(pair[0], fsdp_flat.StateDictType.FULL_STATE_DICT, *configs):
        for gather in pair[0].state_dict, functools.partial(FSDP.optim_state_dict, *pair):
            grew = growth(gather)
            assert grew < 1.25 * unit if dist.get_rank() else grew > (layers - 1) * unit
