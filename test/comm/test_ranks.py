"""Ranks that differ, or do different things, all get an error that says so, and no wrong weight."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, Block, Net, batch, loss, pair, seeded, shard, whole_params
from expecttest import assert_expected_inline
from replica import ORIG, backward, for_each_setting, refused, same_training, sgd, trains_on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_flat import BackwardPrefetch, CPUOffload, MixedPrecision, OutOfStepError, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._comm.control import links
from fsdp_flat.testing import distributed
from fsdp_flat.wrap import ModuleWrapPolicy

# At construction

OTHER_MODELS = {
    r"`head.weight` of shape \(3, 7\).*`head.weight` of shape \(4, 7\)": lambda n: setattr(
        n, "head", nn.Linear(7, 4)
    ),
    r"`stem.bias`.*": lambda net: setattr(net.stem, "bias", None),
    r"`blocks.1.up.weight`.*float32.*float64": lambda net: net.blocks[1].up.double(),
    r"trainable parameter `blocks.2.down.weight`.*frozen": lambda net: net.blocks[2].down.requires_grad_(
        False
    ),
    r"4 units.*5 units": lambda net: net.blocks.append(Block()),
    r"`blocks.1.up.weight`": lambda net: setattr(net.blocks[1].up, "weight", net.blocks[0].up.weight),
}
OTHER_OPTIONS = {
    "sharding_strategy": ShardingStrategy.NO_SHARD,
    "mixed_precision": MixedPrecision(reduce_dtype=torch.bfloat16),
    "cpu_offload": CPUOffload(True),
    "backward_prefetch": BackwardPrefetch.BACKWARD_POST,
    "forward_prefetch": True,
    "use_orig_params": True,
    "sync_module_states": True,
    "transport": "collective",
    "auto_wrap_policy": ModuleWrapPolicy([nn.Linear]),
}


def assert_construction_refused(net, match, **options):
    before = whole_params(net)
    with pytest.raises(ValueError, match=f"on ranks 0, 1 there is .*{match}") as caught:
        shard(net, **options)
    assert "on rank 2 there is" in str(caught.value)
    torch.testing.assert_close(dict(net.named_parameters()), before, rtol=0, atol=0)
    assert not FSDP.fsdp_modules(net)


@pytest.mark.parametrize("difference", OTHER_MODELS, ids=range(len(OTHER_MODELS)))
@distributed(world_size=3)
def test_models_that_differ(difference):
    net = seeded()
    if dist.get_rank() == 2:
        OTHER_MODELS[difference](net)
    assert_construction_refused(net, difference)
    trains_on(*pair())


@distributed(world_size=3)
def test_options_that_differ():
    for name, value in OTHER_OPTIONS.items():
        assert_construction_refused(seeded(), name, **({name: value} if dist.get_rank() == 2 else {}))
    net = seeded()
    assert_construction_refused(
        net, "`head.weight`", ignored_modules=[net.head] if dist.get_rank() == 2 else None
    )
    trains_on(*pair())


@distributed
def test_buffers_that_differ_cannot_be_synchronised():
    net = seeded()
    net.head.register_buffer("counts", torch.zeros(2 + dist.get_rank()))
    with pytest.raises(OutOfStepError, match=r"rank 0 .* shape \(2,\), while rank 1 .* shape \(3,\)"):
        shard(net, sync_module_states=True)


@distributed(world_size=4)
def test_one_rank_of_a_hybrid_mesh_differs():
    mesh = init_device_mesh("cpu", (2, 2))
    with pytest.raises(ValueError, match="The ranks differ"):
        shard(
            Net(2 + (dist.get_rank() == 3)), device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD
        )


@pytest.mark.parametrize("strategy", list(ShardingStrategy))
@distributed(world_size=4, env={"LOCAL_WORLD_SIZE": "2"})
def test_different_random_weights_become_the_first_ranks(strategy):
    torch.manual_seed(dist.get_rank())
    net = Net()
    trains_on(seeded(), shard(net, sharding_strategy=strategy))


# Out of step


class Routed(Net):
    def forward(self, x, route=(0, 1, 2)):
        x = self.stem(x)
        for index in route:
            x = self.blocks[index](x)
        return self.head(x)


def step(model, route=(0, 1, 2)):
    model(batch(), route).sum().backward()
    sgd(model).step()


def summon(model):
    with FSDP.summon_full_params(model):
        pass


def evaluate(model):
    with torch.no_grad():
        model(batch())


def accumulate(model):
    with model.no_sync():
        backward(model, 0)


def frozen_step(model):
    model.blocks[1].requires_grad_(False)
    try:
        step(model)
    finally:
        model.requires_grad_(True)


def failed_step(model):
    with contextlib.suppress(ZeroDivisionError), model.blocks[1].up.register_forward_hook(lambda *_: 1 / 0):
        step(model)


def failed_backward(model):
    def hook(_, __, out):
        out.register_hook(lambda _: 1 / 0)

    with contextlib.suppress(ZeroDivisionError), model.blocks[1].up.register_forward_hook(hook):
        step(model)


#: What rank 1 does before its next step, and the words by which the error must tell of it.
DETOURS = {
    "order": (lambda model: step(model, (1, 0, 2)), "`blocks.1`"),
    "skip": (lambda model: step(model, (0, 1)), "`blocks.2`"),
    "repeat": (lambda model: step(model, (0, 1, 2, 2)), "`blocks.2`"),
    "inner_unit": (lambda model: model.blocks[1](batch()), "`blocks.1`"),
    "no_backward": (lambda model: model(batch()), "began a forward"),
    "evaluation": (evaluate, "without gradients"),
    "no_sync": (accumulate, "no_sync"),
    "frozen": (frozen_step, "`blocks.1`"),
    "summon": (summon, "summon_full_params"),
    "apply": (lambda model: model.apply(lambda _: None), "apply"),
    "save": (lambda model: model.state_dict(), "state_dict"),
    "load": (lambda model: model.load_state_dict(seeded().state_dict()), "load_state_dict"),
    "optimizer_state": (lambda model: FSDP.optim_state_dict(model, sgd(model)), "optim"),
    "clip": (lambda model: model.clip_grad_norm_(1), "clip_grad_norm_"),
    "torch_clip": (lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1), "clip_grad_norm_"),
    "another_model": (lambda model: shard(Net()), "wrapped a model"),
    "exception": (failed_step, "exception in a forward"),
    "exception_in_backward": (failed_backward, "exception in a backward"),
}


def assert_out_of_step(plain, model, detour, words, culprit=1):
    trains_on(plain, model)
    with refused(model, OutOfStepError, words) as caught:
        if dist.get_rank() == culprit:
            detour(model)
        step(model)
    assert f"rank {culprit} " in str(caught.value)
    trains_on(plain, model)


@pytest.mark.parametrize("name", DETOURS)
@distributed
def test_one_rank_takes_a_detour(name):
    for_each_setting(lambda plain, model: assert_out_of_step(plain, model, *DETOURS[name]), Routed, ORIG)


@pytest.mark.parametrize("strategy", [ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD])
@distributed(world_size=3)
def test_detours_under_other_strategies(strategy):
    plain, model = pair(Routed, sharding_strategy=strategy, transport="p2p")
    for name in "order", "skip", "no_sync", "frozen", "exception_in_backward":
        assert_out_of_step(plain, model, *DETOURS[name])


@distributed
def test_without_sharding_one_rank_may_evaluate_alone():
    plain, model = pair(Routed, sharding_strategy=ShardingStrategy.NO_SHARD)
    if dist.get_rank() == 1:
        evaluate(model)
    trains_on(plain, model)


@distributed
def test_ranks_run_different_models():
    def check(plain, model):
        other = shard(seeded(Routed), transport=model.transport)
        assert_out_of_step(plain, model, lambda _: step(other), r"model \d+, while .* model \d+")

    for_each_setting(check, Routed, ORIG)


@distributed
def test_ranks_run_the_backwards_of_two_forwards_in_different_orders():
    def work(model, step):
        losses = [loss(model, step=step), loss(model, step=9)]
        for value in losses[:: 1 if dist.get_rank() else -1]:
            value.backward()

    same_training(work)


@distributed(world_size=3)
def test_error_text():
    _, model = pair(Routed)
    with pytest.raises(OutOfStepError) as caught:
        step(model, (0, 2) if dist.get_rank() == 1 else (0, 1))
    assert_expected_inline(
        str(caught.value),
        """The ranks are out of step: ranks 0, 2 ran `blocks.1` of model 1, while rank 1 ran `blocks.2` of model 1. All ranks must make the same calls, and run the same units in the same order, on the same number of batches.""",
    )


@pytest.mark.parametrize("name", ["order", "no_sync", "evaluation", "save", "exception_in_backward"])
@distributed(world_size=4, timeout=20, env={"LOCAL_WORLD_SIZE": "2"})
def test_one_rank_of_a_hybrid_mesh_takes_a_detour(name):
    """Its shard group finds out first. The other replicas must hear of it too, before they update."""
    plain, model = pair(Routed, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    assert_out_of_step(plain, model, *DETOURS[name])


@distributed(world_size=5)
def test_groups_whose_ranks_pass_messages_on():
    links.RADIX = 2
    assert len(links.stages(5)) == 3

    def check(plain, model):
        for name in "order", "save":
            assert_out_of_step(plain, model, *DETOURS[name], culprit=3)

    for_each_setting(check, Routed, ORIG)


@distributed
def test_ranks_that_cast_differently_after_wrapping():
    dtype = [torch.float16, torch.bfloat16][dist.get_rank()]
    for options in (
        *({"transport": each} for each in TRANSPORTS),
        {"sharding_strategy": ShardingStrategy.NO_SHARD},
    ):
        model = shard(seeded(), **options).to(dtype)
        with pytest.raises(OutOfStepError, match=r"rank 0 ran .* in torch.float16, .* in torch.bfloat16"):
            model(batch(dtype=dtype)).sum().backward()


@distributed
def test_one_rank_freezes_a_parameter_after_wrapping():
    for transport in TRANSPORTS:
        plain, model = pair(use_orig_params=True, transport=transport)
        model.head.bias.requires_grad_(dist.get_rank() == 0)
        with pytest.raises(OutOfStepError, match=r"rank 1 had frozen `head.bias`"):
            loss(model)
        model.head.bias.requires_grad_(True)
        trains_on(plain, model)
