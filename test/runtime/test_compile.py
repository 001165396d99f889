"""`torch.compile` inside, outside and around wrappers."""

import subprocess
import sys

import pytest
import torch
from common import Block, Net, assert_same_grads, backward_both, batch, loss, pair, seeded, shard
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision
from fsdp_flat.testing import distributed, plain_backward


class Compiler:
    """The `aot_eager` backend, which keeps the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def inside(module, backend, **options):
    for index, block in enumerate(module.blocks):
        module.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    return FSDP(module, auto_wrap_policy="auto", **options)


def in_place(module, backend, **options):
    for block in module.blocks:
        block.compile(backend=backend, fullgraph=True)
    return shard(module, **options)


def outside(module, backend, **options):
    model = shard(module, **options)
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def around(module, backend, **options):
    return torch.compile(shard(module, **options), backend=backend)


def one_unit(module, backend, **options):
    return torch.compile(FSDP(module, **options), backend=backend)


def assert_trains_like(plain, model):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for step in range(3):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            torch.testing.assert_close(loss(model, step=step), loss(plain, step=step))
            backward_both(plain, model, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with FSDP.summon_full_params(model):
        got = {name.replace("_orig_mod.", ""): param.clone() for name, param in model.named_parameters()}
    torch.testing.assert_close(got, dict(plain.named_parameters()))


@pytest.mark.parametrize(
    ("how", "use_orig_params", "transport"),
    [
        (inside, False, "p2p"),
        (in_place, True, "shm"),
        (outside, True, "collective"),
        (around, False, "shm"),
        (around, True, "p2p"),
        (one_unit, True, "p2p"),
    ],
)
@distributed
def test_equal_blocks_share_one_graph_that_is_never_recompiled(how, use_orig_params, transport):
    traced, compiler = set(), Compiler()
    trace = torch._dynamo.symbolic_convert.InstructionTranslatorBase.run

    def spy(translator):
        traced.add(translator.f_globals["__name__"])
        return trace(translator)

    torch._dynamo.symbolic_convert.InstructionTranslatorBase.run = spy
    model = how(seeded(), compiler, use_orig_params=use_orig_params, transport=transport)
    assert_trains_like(seeded(), model)
    assert len(compiler.graphs) == 1
    assert "common" in traced
    assert not [name for name in traced if name.startswith("fsdp_flat")]


class Checkpointed(Net):
    reentrant = False

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize(("how", "reentrant"), [(in_place, False), (in_place, True), (around, False)])
@distributed
def test_with_activation_checkpointing(how, reentrant):
    Checkpointed.reentrant, compiler = reentrant, Compiler()
    model = how(seeded(Checkpointed), compiler, use_orig_params=True, transport="p2p")
    assert_trains_like(seeded(Checkpointed), model)


@distributed
def test_mixed_precision_and_evaluation():
    options = {"mixed_precision": MixedPrecision(torch.bfloat16), "transport": "p2p"}
    eager, compiled = shard(seeded(), **options), in_place(seeded(), "aot_eager", **options)
    for model in eager, compiled:
        loss(model).backward()
    assert_same_grads(compiled, eager)
    with torch.no_grad():
        torch.testing.assert_close(compiled(batch()), eager(batch()))


@distributed
def test_a_compiled_training_step():
    plain, model = pair(use_orig_params=True)
    compiler = Compiler()

    @torch.compile(backend=compiler)
    def forward_and_backward(x):
        model(x).square().mean().backward()
        return model.clip_grad_norm_(0.1)

    plain_backward(plain, lambda rank: loss(plain, rank).backward())
    torch.testing.assert_close(
        forward_and_backward(batch()), nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    )
    assert_same_grads(model, plain)
    assert compiler.graphs


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@distributed
def test_a_compiled_forward_that_writes_its_weights_is_refused():
    model = torch.compile(FSDP(Clamping()), backend="aot_eager")
    with pytest.raises(RuntimeError, match="modified its own parameters"):
        model(batch())


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed
def test_a_compiled_block_that_is_called_without_its_wrapper(use_orig_params):
    model = in_place(seeded(), "aot_eager", use_orig_params=use_orig_params)
    loss(model).backward()
    got = torch.compile(model.blocks[0].module.forward, backend="aot_eager")(batch())
    torch.testing.assert_close(got, seeded().blocks[0](batch()))


def test_import_leaves_dynamo_alone():
    script = "import sys, fsdp_flat; fsdp_flat._patches.install(); sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
