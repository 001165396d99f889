"""torch's own FSDP configuration objects, its profiler, and the examples of docs/tools.md."""

import collections
import functools
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, Block, Net, assert_same_grads, backward_both, loss, pair, seeded, shard
from torch.distributed import fsdp as theirs
from torch.distributed.fsdp import wrap as their_wrap

import fsdp_flat as ours
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import assert_matches_plain, distributed, run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@distributed
def test_torchs_enums_and_configs_become_ours():
    def options(package, strategy, prefetch):
        return {
            "sharding_strategy": package.ShardingStrategy[strategy],
            "backward_prefetch": package.BackwardPrefetch[prefetch],
            "cpu_offload": package.CPUOffload(offload_params=True),
            "mixed_precision": package.MixedPrecision(
                torch.bfloat16, torch.float32, cast_forward_inputs=True
            ),
        }

    for index, strategy in enumerate(theirs.ShardingStrategy):
        names = strategy.name, list(theirs.BackwardPrefetch)[index % 2].name
        model, reference = (shard(seeded(), **options(package, *names)) for package in (theirs, ours))
        for wrapper in FSDP.fsdp_modules(model):
            assert {key: getattr(wrapper, key) for key in options(ours, *names)} == options(ours, *names)
        loss(model).backward(), loss(reference).backward()
        assert_same_grads(model, reference, rtol=0, atol=0)


@pytest.mark.parametrize(
    "policy",
    [
        their_wrap.ModuleWrapPolicy({Block}),
        their_wrap.CustomPolicy(
            lambda m: isinstance(m, Block) and {"sharding_strategy": theirs.ShardingStrategy.NO_SHARD}
        ),
        functools.partial(their_wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        functools.partial(their_wrap.size_based_auto_wrap_policy, min_num_params=150),
        functools.partial(their_wrap.lambda_auto_wrap_policy, lambda_fn=lambda m: isinstance(m, Block)),
    ],
)
@distributed
def test_torchs_policies(policy):
    model = FSDP(Net(), auto_wrap_policy=policy)
    assert [type(wrapper.module) for wrapper in FSDP.fsdp_modules(model)] == [Net, Block, Block, Block]
    assert_matches_plain(Net, loss, auto_wrap_policy=policy)


@distributed
def test_torchs_state_dict_settings():
    plain, model = pair()
    configs = theirs.FullStateDictConfig(rank0_only=True), theirs.FullOptimStateDictConfig(rank0_only=True)
    with FSDP.state_dict_type(model, theirs.StateDictType.FULL_STATE_DICT, *configs):
        torch.testing.assert_close(model.state_dict(), {} if dist.get_rank() else plain.state_dict())


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed
def test_torchs_static_methods_act_on_our_model_and_still_on_its_own(use_orig_params):
    Theirs = theirs.FullyShardedDataParallel
    plain, model = pair(use_orig_params=use_orig_params)
    for each in model, Theirs(seeded(), device_id=torch.device("cpu"), use_orig_params=use_orig_params):
        with Theirs.summon_full_params(module=each):
            torch.testing.assert_close(dict(each.named_parameters()), dict(plain.named_parameters()))
    with pytest.raises(ValueError, match="both torch's FSDP and"):
        Theirs.summon_full_params(torch.nn.ModuleList([model, each]))
    with Theirs.state_dict_type(model, theirs.StateDictType.SHARDED_STATE_DICT):
        assert isinstance(model.state_dict()["head.weight"], ours.PieceTensor)
    backward_both(plain, model)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.step()
    state = Theirs.optim_state_dict(model, optimizer)["state"]
    torch.testing.assert_close(state["head.weight"]["momentum_buffer"], plain.head.weight.grad)


def test_torchs_class_may_be_imported_after_wrapping():
    script = """
import sys, torch, fsdp_flat
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = fsdp_flat.FullyShardedDataParallel(torch.nn.Linear(2, 3))
assert "torch.distributed.fsdp" not in sys.modules
from torch.distributed.fsdp import FullyShardedDataParallel
with FullyShardedDataParallel.summon_full_params(model):
    print(*(name for name, _ in model.named_parameters()))
torch.distributed.destroy_process_group()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("weight bias\n")


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_a_trace_labels_each_units_gather_wait_and_reduce(transport, tmp_path):
    plain, model = pair(transport=transport)
    with torch.profiler.profile() as profile:
        backward_both(plain, model)
    assert_same_grads(model, plain)
    path = tmp_path / f"{dist.get_rank()}.json"
    profile.export_chrome_trace(str(path))
    actions = collections.defaultdict(set)
    for event in json.loads(path.read_text())["traceEvents"]:
        if found := re.fullmatch(r"fsdp_flat\.(\w+) (.*) of model \d+", event["name"]):
            actions[found[2]].add(found[1])
    units = ["the root", "`blocks.0`", "`blocks.1`", "`blocks.2`"]
    assert actions == {unit: {"gather", "wait", "reduce"} for unit in units}


@pytest.mark.parametrize(
    ("name", "world_size", "args"),
    [("muon.py", 2, []), ("compile_and_profile.py", 2, ["aot_eager"]), ("tensor_parallel.py", 4, [])],
)
def test_the_training_examples_learn(name, world_size, args, capfd, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    run(lambda: runpy.run_path(str(EXAMPLES / name))["main"](*args), world_size)
    first, last = re.search(r"went from (\S+) to (\S+)\.", capfd.readouterr().out).groups()
    assert float(last) < float(first) / 2


def test_the_planning_example(capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "will_it_fit.py"))
    assert capsys.readouterr().out.endswith("activations: FULL_SHARD, SHARD_GRAD_OP, HYBRID_SHARD\n")
