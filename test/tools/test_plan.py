"""`fsdp_flat.plan` and its command line, against what real runs hold and send."""

import ctypes
import functools
import json
import platform
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import Block, MixedNet, Net, TiedNet, loss, seeded, shard
from expecttest import assert_expected_inline
from torch import nn

from fsdp_flat import CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.__main__ import main
from fsdp_flat.planning import plan
from fsdp_flat.testing import distributed, run
from fsdp_flat.wrap import CustomPolicy, ModuleWrapPolicy

FULL, GRAD_OP, NO_SHARD, HYBRID, _ = ShardingStrategy
BF16 = MixedPrecision(torch.bfloat16)


class Layer(nn.Linear):
    def forward(self, x):
        return self.weight.mv(x) + self.bias  # a product of matrices would add its kernel's scratch memory


class Wide(nn.Module):
    """Large enough for the system's count of memory to be the tensors', with next to no activations."""

    def __init__(self, width=512):
        super().__init__()
        self.stem = Layer(8, width)
        self.blocks = nn.Sequential(
            *(nn.Sequential(Layer(width, 2 * width), Layer(2 * width, width)) for _ in range(6))
        )
        self.head = Layer(width, 5 * width)
        self.blocks[2][0].requires_grad_(False)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class Tied(Wide):
    """As in a language model, the first and the last layer share the largest weight."""

    def __init__(self, width=512):
        super().__init__(width)
        self.stem = nn.Embedding(5 * width, width)
        self.head.weight = self.stem.weight

    def forward(self, x):
        return nn.functional.linear(self.blocks(self.stem(x.long())[0]), self.head.weight, self.head.bias)


def memory(name, file="status"):
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self", file).read_text())[1])


def memory_held():
    dist.barrier()
    ctypes.CDLL(None).malloc_trim(0)
    held = memory("RssAnon") + memory("Pss_Shmem", "smaps_rollup")
    dist.barrier()
    return held


def train_and_measure(make, options):
    """What the system counts for this rank between steps, and how far a backward goes above that."""
    ctypes.CDLL(None).mallopt(-3, 1 << 15)  # M_MMAP_THRESHOLD: a freed tensor goes back to the system
    torch.backends.mkldnn.enabled = False  # it keeps memory for each shape of matrix
    for width in 8, 512:  # the first pays for whatever is set up once
        before = memory_held()
        model = FSDP(make(width), auto_wrap_policy="auto", **options)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            Path("/proc/self/clear_refs").write_text("5")
            model(torch.ones(8)).sum().backward()
            optimizer.step()
        extra = memory("VmHWM") - memory("VmRSS")
    return memory_held() - before, extra


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's count of a process's memory")
@pytest.mark.parametrize(
    ("make", "world_size", "strategy", "options"),
    [
        (Wide, 2, FULL, {"transport": "shm"}),
        (Wide, 3, FULL, {"transport": "shm", "mixed_precision": BF16}),
        (Wide, 3, FULL, {"transport": "p2p", "forward_prefetch": True}),
        (Wide, 2, GRAD_OP, {"transport": "p2p", "mixed_precision": BF16}),
        (Wide, 2, FULL, {"transport": "collective", "backward_prefetch": None}),
        (Wide, 2, NO_SHARD, {}),
        (Wide, 4, HYBRID, {"transport": "p2p"}),
        (Tied, 2, FULL, {"transport": "p2p"}),
    ],
)
def test_the_prediction_is_within_5_percent_of_a_real_run(make, world_size, strategy, options):
    per_host = 2 if strategy is HYBRID else world_size
    with torch.device("meta"):
        predicted = plan(make(), world_size, device="cpu", ranks_per_host=per_host, **options).strategies[
            strategy
        ]
    measured = run(
        train_and_measure,
        world_size,
        args=[make, options | {"sharding_strategy": strategy, "use_orig_params": world_size == 3}],
        env={"LOCAL_WORLD_SIZE": str(per_host)},
    )
    held, extra = (sum(each) / world_size for each in zip(*measured, strict=True))
    assert predicted.held == pytest.approx(held, rel=0.05)
    assert predicted.peak == pytest.approx(held + extra, rel=0.05)


@pytest.mark.parametrize("make", [Net, TiedNet, MixedNet])
@distributed(3)
def test_units_padding_and_traffic_are_the_wrappers(make):
    predicted = plan(
        make(), 3, auto_wrap_policy=ModuleWrapPolicy([Block]), device="cpu", transport="collective"
    )
    for strategy in FULL, GRAD_OP:
        model = shard(seeded(make), sharding_strategy=strategy, transport="collective")
        shards = [sum(map(torch.numel, wrapper.params)) for wrapper in FSDP.fsdp_modules(model)]
        assert [unit.numel + unit.padding for unit in predicted.units] == [3 * numel for numel in shards]
        loss(model).backward()
        with torch.profiler.profile(record_shapes=True) as profile:
            loss(model, step=1).backward()
        itemsizes = {"unsigned char": 1, "float": 4, "double": 8}
        shares = {"gloo:all_gather": 2, "gloo:all_to_all": 2 / 3}  # of its input, what a rank sends
        sent = sum(
            event.input_shapes[0][0] * itemsizes[event.input_dtypes[0]] * shares[event.name]
            for event in profile.events()
            if event.name in shares
        )
        assert predicted.strategies[strategy].traffic == round(sent)


def test_the_report():
    with torch.device("meta"):
        model = Wide(4096)
    result = plan(model, 48, mixed_precision=BF16, cpu_offload=CPUOffload(True))
    assert_expected_inline(
        str(result),
        """\
486,670,336 parameters in 7 units, on 48 cuda ranks (8 a host)

unit                   count  parameters   trainable  padding
root (Wide)                1  83,943,424  83,943,424      128
blocks.* (Sequential)      5  67,121,152  67,121,152      128
blocks.2 (Sequential)      1  67,121,152  33,558,528      128

each rank                FULL_SHARD  SHARD_GRAD_OP   NO_SHARD  HYBRID_SHARD  _HYBRID_SHARD_ZERO2
parameters                 38.7 MiB       38.7 MiB    1.8 GiB     232.1 MiB            232.1 MiB
gradients                  36.0 MiB       36.0 MiB    1.7 GiB     216.1 MiB            216.1 MiB
optimizer state            72.0 MiB       72.0 MiB    3.4 GiB     432.1 MiB            432.1 MiB
buffers                   612.9 MiB      932.9 MiB  928.2 MiB     656.2 MiB            976.3 MiB
of these, on the host     146.7 MiB      146.7 MiB    6.9 GiB     880.2 MiB            880.2 MiB
held between steps        612.9 MiB      932.9 MiB  928.2 MiB     656.2 MiB            976.3 MiB
peak, activations aside   901.0 MiB        1.2 GiB    1.2 GiB     944.3 MiB              1.2 GiB
sent in a step              2.4 GiB        1.7 GiB    1.7 GiB       2.4 GiB              1.7 GiB
transport                collective     collective      local    collective           collective""",
    )


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adafactor])
def test_a_plan_can_be_made_under_the_meta_device(optimizer):
    expected = plan(Net(), 4, optimizer=optimizer).strategies
    with torch.device("meta"):
        assert plan(Net(), 4, optimizer=optimizer).strategies == expected


def test_the_model_is_left_alone_and_options_count():
    model = seeded()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    numel = sum(param.numel() for param in model.parameters())

    def full(**options):
        return plan(model, 4, **options).strategies[FULL]

    assert len(plan(model, 4, auto_wrap_policy=None).units) == 1
    assert full().optimizer_state == 2 * full().parameters
    assert (
        full(optimizer=functools.partial(torch.optim.SGD, momentum=0.9)).optimizer_state == full().parameters
    )
    assert full(optimizer=None).optimizer_state == full(optimizer=torch.optim.Adafactor).optimizer_state == 0
    assert full(ignored_modules=list(model.children())).parameters == 4 * numel
    replicated = CustomPolicy(lambda module: isinstance(module, Block) and {"sharding_strategy": NO_SHARD})
    assert full(auto_wrap_policy=replicated).parameters > 3 * full().parameters
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size must be a positive integer"),
        ({"world_size": 12, "ranks_per_host": 8}, "does not divide"),
        ({"world_size": 2, "transport": "shm"}, "is for the CPU"),
        ({"world_size": 16, "transport": "shm", "device": "cpu"}, "all ranks on one host"),
        ({"world_size": 2, "mixed_precision": torch.bfloat16}, "must be a MixedPrecision"),
        ({"world_size": 2, "optimizer": "adam"}, "must be a class"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(Net(), **options)


LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}


def test_command_line_plans_70b_and_runs_no_code_from_the_folder(tmp_path, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "custom.py").write_text("raise SystemExit('the code of the folder was run')")
    custom = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | custom), encoding="utf-8-sig")
    main(["plan", str(tmp_path), "--world-size", "1024", "--param-dtype", "bfloat16"])
    assert_expected_inline(
        capsys.readouterr().out,
        """\
70,553,706,496 parameters in 81 units, on 1,024 cuda ranks (8 a host)

unit                                count     parameters      trainable  padding
root (LlamaForCausalLM)                 1  2,101,354,496  2,101,354,496        0
model.layers.* (LlamaDecoderLayer)     80    855,654,400    855,654,400        0

each rank                FULL_SHARD  SHARD_GRAD_OP   NO_SHARD  HYBRID_SHARD  _HYBRID_SHARD_ZERO2
parameters                262.8 MiB      262.8 MiB  262.8 GiB      32.9 GiB             32.9 GiB
gradients                 262.8 MiB      262.8 MiB  262.8 GiB      32.9 GiB             32.9 GiB
optimizer state           525.7 MiB      525.7 MiB  525.7 GiB      65.7 GiB             65.7 GiB
buffers                     8.7 GiB      131.4 GiB  131.4 GiB       9.6 GiB            132.3 GiB
held between steps          9.7 GiB      132.4 GiB    1.2 TiB     141.0 GiB            263.7 GiB
peak, activations aside    15.2 GiB      138.0 GiB    1.2 TiB     146.5 GiB            269.2 GiB
sent in a step            390.0 GiB      262.6 GiB  262.6 GiB     374.1 GiB            262.6 GiB
transport                collective     collective      local    collective           collective
""",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "config.json is not valid JSON"),
        ("[]", "has no model_type"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "custom.Config"}}', "is never run"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_command_line_explains_a_bad_config(tmp_path, text, message):
    pytest.importorskip("transformers")
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["plan", str(tmp_path), "--world-size", "2"])
