"""`save_checkpoint` and `load_checkpoint`."""

import functools
import itertools
import os
import pickle
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import adamw, assert_resumes, assert_same_snapshot, fresh, other, snapshot, train, trained
from common import WIDTH, Block, MixedNet, Net, TiedNet, seeded, shard
from stamps import Stamped, fails
from torch import nn
from torch.testing import assert_close

import fsdp_flat
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy, load_checkpoint, save_checkpoint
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


class Code:
    pass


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
    with torch.serialization.safe_globals([Code]):
        save_checkpoint(tmp_path / "value", model, extra=Code())
    if dist.get_rank() == 0:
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
    assert sorted(path.name for path in others) == [".metadata", "__0_0.distcp", "__1_0.distcp", "index"]

    dcp.save({"theirs": torch.ones(1)}, checkpoint_id=tmp_path / "theirs")
    with pytest.raises(FileExistsError, match="not written by save_checkpoint"):
        save_checkpoint(tmp_path / "theirs", model)
    with pytest.raises(ValueError, match="one folder"):
        save_checkpoint(tmp_path / str(dist.get_rank()), model)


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


def copied(source, target):
    if dist.get_rank() == 0:
        shutil.copytree(source, target)
    dist.barrier()
    return target


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@distributed
def test_a_checkpoint_of_format_1_is_kept_and_replaced(tmp_path):
    pair, folder = tiny(), copied(FORMAT_1, tmp_path / "run")
    save_checkpoint(folder, *pair, extra="new", keep=2)
    assert load_checkpoint(folder, *pair) == "new"
    assert load_checkpoint(folder, *pair, earlier=1)["step"] == 7
    assert_close(pair[0].state_dict()["0.weight"], torch.arange(9.0).view(3, 3))
    save_checkpoint(folder, *pair)
    assert len(list(folder.glob("shards-*"))) == 1
    # As after a save by the earlier version, which leaves the newer subfolder where it is.
    on_first_rank(lambda: shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True))
    assert load_checkpoint(folder, *pair)["step"] == 7


@distributed
def test_keep_and_earlier(tmp_path):
    model = Stamped()
    for number in range(5):
        model.save(tmp_path, number, keep=3)
    assert [model.load(tmp_path, earlier=earlier) for earlier in range(3)] == [4, 3, 2]
    with pytest.raises(ValueError, match=r"has 2 checkpoint\(s\) before its latest"):
        model.load(tmp_path, earlier=3)
    with pytest.raises(ValueError, match="earlier must be"):
        model.load(tmp_path, earlier=-1)
    with pytest.raises(ValueError, match="must load one checkpoint"):
        model.load(tmp_path, earlier=dist.get_rank())
    for keep in 0, 1.5, True, 1 + dist.get_rank():
        with pytest.raises(ValueError, match="keep"):
            model.save(tmp_path, 5, keep=keep)

    _, middle, newest = sorted(tmp_path.glob("shards-*"))
    on_first_rank(lambda: [(middle / "index").unlink(), shutil.rmtree(newest)])
    with fails("the file is missing"):  # and not the one before it
        model.load(tmp_path)
    with fails("has no `index`"):
        model.load(tmp_path, earlier=1)
    assert model.load(tmp_path, earlier=2) == 2
    model.save(tmp_path, 6, keep=2)
    assert [model.load(tmp_path, earlier=earlier) for earlier in range(2)] == [6, 2]


@distributed
def test_only_a_folder_with_no_trace_of_a_checkpoint_means_start_afresh(tmp_path):
    model, folder = Stamped(), tmp_path / "run"
    model.save(folder, 1)
    for blind in 0, 1:
        with fails("must share the folder"):
            model.load(tmp_path / "unmounted" if dist.get_rank() == blind else folder)
    with fails("the one that has `.metadata`"):
        model.load(next(folder.glob("shards-*")))
    on_first_rank(lambda: (tmp_path / "link").symlink_to(tmp_path / "unmounted"))
    with fails("is a link to", OSError):
        model.load(tmp_path / "link" / "run")
    with fails("Not a directory", OSError):
        model.load(folder / ".metadata")

    old = copied(FORMAT_1, tmp_path / "old")
    on_first_rank(lambda: [(each / ".metadata").unlink() for each in (folder, old)])  # as `mv run/* new` does
    assert model.load(folder) == 1
    with fails("bring `.metadata` along"):
        load_checkpoint(old, *tiny())
    with fails("bring `.metadata` along", FileExistsError):
        model.save(old, 2)
    assert len(list(old.rglob("*.distcp"))) == 2


@distributed
def test_copies_that_differ_are_never_mixed(tmp_path):
    model, folder = Stamped(), tmp_path / "run"
    model.save(folder, 1)
    stale = copied(folder, tmp_path / "stale")
    model.save(folder, 2)
    with fails("must share the folder"):
        model.load(stale if dist.get_rank() else folder)
    on_first_rank(lambda: shutil.copy(next(stale.glob("*/__1_0.distcp")), next(folder.glob("shards-*"))))
    with fails("another file under this name"):
        model.load(folder)


@distributed(world_size=1)
def test_a_flipped_bit_or_a_cut_in_the_index_is_refused(tmp_path):
    model, chance = Stamped(), random.Random(0)
    model.save(tmp_path, 1)
    for path in tmp_path / ".metadata", *tmp_path.glob("*/index"):
        good = path.read_bytes()
        for at in *chance.sample(range(len(good)), 60), *range(len(good) - 130, len(good)):
            for bad in good[:at], good[:at] + bytes([good[at] ^ 1 << chance.randrange(8)]) + good[at + 1 :]:
                path.write_bytes(bad)
                with fails("is damaged", ValueError):
                    model.load(tmp_path)
        with fails("left as it is", FileExistsError):
            model.save(tmp_path, 2)
        path.unlink()  # the other is a copy
        assert model.load(tmp_path) == 1
        path.write_bytes(good)


@distributed
def test_a_folder_that_is_not_shared_or_is_no_url_is_refused(tmp_path):
    model, host = Stamped(), tmp_path / str(dist.get_rank())
    host.mkdir()
    os.chdir(host)
    for folder, wait in itertools.product(["run", "memory://bucket/run"], [True, False]):
        with fails("must share the folder"):
            model.save(folder, 1, wait=wait)
    for call in model.load, functools.partial(model.save, number=1):
        with fails("cannot open the URL s4://bucket/run", ValueError):
            call("s4://bucket/run")
        with fails("lost a slash", ValueError):
            call(Path("s3://bucket/run"))
    assert not [path for path in host.rglob("*") if path.name != "run"]
    model.save(f"file://{tmp_path}/run", 2)
    assert model.load(tmp_path / "run") == 2


@distributed(world_size=1)
def test_any_generator_of_numpy_is_restored(tmp_path):
    model = Stamped()
    for kind in np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64:
        np.random.set_bit_generator(kind(0))
        model.save(tmp_path, 1)
        want = np.random.randn(3).tolist()
        model.load(tmp_path)
        assert np.random.randn(3).tolist() == want
    np.random.set_bit_generator(np.random.MT19937(0))
    with pytest.warns(UserWarning, match="NumPy's random-number state was not restored"):
        model.load(tmp_path)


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
