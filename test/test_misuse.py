"""Misuse on all ranks alike is right, or refused with its cause and cure. Either way the model trains on."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.utils.prune
from common import WIDTH, Block, Net, assert_same_params, batch, loss, pair, seeded, shard
from expecttest import assert_expected_inline
from replica import (
    BOTH,
    FLAT,
    ORIG,
    average,
    backward,
    for_each_setting,
    no_sync,
    refused,
    same_script,
    sgd,
    train,
    trains_on,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm  # before any wrapping

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed


def assert_refused(misuse, error, match, modes=BOTH, transports=("shm", "p2p")):
    def check(plain, model):
        with refused(model, error, match):
            misuse(model)
        trains_on(plain, model)

    for_each_setting(check, Net, modes, transports)


# Optimizers


@distributed
def test_optimizer_from_before_wrapping():
    net = seeded()
    optimizer = sgd(net)
    model = shard(net)
    with refused(model, ShardedError, "build the optimizer after wrapping"):
        optimizer.zero_grad()
    backward(model, 0)
    with refused(model, RuntimeError, "built before the model was wrapped"):
        optimizer.step()

    plain, net = seeded(), seeded()
    optimizer = sgd(net)
    model = shard(net, use_orig_params=True)
    train(plain), train(model, optimizer=optimizer)
    assert_same_params(model, plain)


@distributed
def test_optimizer_with_state_from_before_wrapping():
    shard(Net())  # so that the guard has already seen the optimizer below
    net = seeded()
    optimizer = torch.optim.Adam(net.parameters())
    train(net, optimizer=optimizer)
    model = shard(net, use_orig_params=True)
    with refused(model, RuntimeError, "`exp_avg` for `.*` dates from before wrapping"):
        train(model, optimizer=optimizer)


@distributed
def test_optimizer_group_from_a_module_inside_a_unit():
    def misuse(model):
        backward(model, 0)
        torch.optim.SGD([{"params": model.blocks.parameters()}, {"params": model.head.parameters()}]).step()

    assert_refused(misuse, RuntimeError, "from a module inside a unit", FLAT)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS])
@distributed
def test_optimizers_that_need_whole_tensors(kind):
    def step(model):
        backward(model, 0)
        kind([param for param in model.parameters() if param.ndim == 2 or kind is not torch.optim.Muon]).step(
            lambda: torch.zeros(())
        )

    modes = ORIG if kind is torch.optim.Muon else BOTH  # its constructor refuses flat parameters
    assert_refused(step, RuntimeError, f"{kind.__name__} needs whole tensors", modes)
    step(Net())


@distributed
def test_another_librarys_adafactor():
    class Adafactor(torch.optim.SGD):
        pass

    assert_refused(lambda model: Adafactor(model.parameters()).step(), RuntimeError, "needs whole tensors")


@distributed
def test_whole_tensor_optimizer_works_without_sharding():
    def script(model):
        train(model, optimizer=torch.optim.Adafactor(model.parameters(), eps=(1e-6, 1e-3)))

    same_script(script, modes=ORIG, transports=["auto"], sharding_strategy=ShardingStrategy.NO_SHARD)


@distributed
def test_shards_added_to_an_optimizer_later():
    _, model = pair(use_orig_params=True)
    optimizer = torch.optim.Adafactor(Net().parameters())
    optimizer.step()
    optimizer.add_param_group({"params": model.parameters()})
    with refused(model, RuntimeError, "Adafactor needs whole tensors"):
        train(model, optimizer=optimizer)


@distributed
def test_step_inside_summon():
    def misuse(model):
        optimizer = sgd(model)
        backward(model, 0)
        with FSDP.summon_full_params(model):
            optimizer.step()

    assert_refused(misuse, RuntimeError, "step.. cannot run inside summon_full_params")


@pytest.mark.parametrize(
    "act",
    [lambda m: sgd(m).step(), lambda m: m.clip_grad_norm_(1), lambda m: clip_grad_norm_(m.parameters(), 1)],
    ids=["step", "clip", "torch_clip"],
)
@distributed
def test_unreduced_gradients(act):
    def misuse(model):
        with model.no_sync():
            backward(model, 0)
        act(model)

    assert_refused(misuse, RuntimeError, "no_sync has held back")


@distributed
def test_closure_may_run_the_backward_that_averages():
    def script(model):
        with no_sync(model):
            backward(model, 0)
        sgd(model).step(lambda: (backward(model, 1), average(model)))

    def misuse(model):
        with model.no_sync():
            sgd(model).step(closure=lambda: backward(model, 0))

    same_script(script, transports=["shm"])
    assert_refused(misuse, RuntimeError, "no_sync has held back")


@distributed
def test_step_during_forward():
    def misuse(model):
        optimizer = sgd(model)
        with model.head.register_forward_hook(lambda *_: optimizer.step()):
            backward(model, 0)

    assert_refused(misuse, RuntimeError, "during the forward or backward")


def _step(model):
    backward(model, 1)
    sgd(model).step()


def _edit_in_summon(model):
    with FSDP.summon_full_params(model), torch.no_grad():
        model.head.weight.mul_(2)


@pytest.mark.parametrize("change", [_step, _edit_in_summon, lambda m: m.load_state_dict(Net().state_dict())])
@distributed
def test_weights_changed_between_forward_and_backward(change):
    def script(model):
        value = loss(model)
        change(model)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()
        model.load_state_dict(seeded().state_dict())
        train(model)

    same_script(script)


@distributed
def test_torch_grad_scaler():
    def step(model, enabled=True):
        scaler = torch.amp.GradScaler("cpu", init_scale=2, enabled=enabled)
        scaler.scale(loss(model)).backward()
        scaler.step(sgd(model))

    assert_refused(step, RuntimeError, "Use .*ShardedGradScaler")
    step(Net())
    step(shard(Net()), enabled=False)
    step(shard(Net(), sharding_strategy=ShardingStrategy.NO_SHARD))


# Clipping


@pytest.mark.parametrize("order", [2, 1, float("inf")])
@distributed(world_size=3)
def test_torch_clip_takes_the_norm_over_all_ranks(order):
    def script(model):
        extra = nn.Parameter(torch.ones(3))
        extra.grad, norms = torch.full((3,), 0.5), []
        backward(model, 0)
        average(model)
        norms.append(clip_grad_norm_(model.blocks[1].parameters(), 0.2, order))
        norms.append(get_total_norm((param.grad.detach() for param in model.parameters()), order))
        clip_grads_with_norm_(model.parameters(), 0.8, norms[-1])
        norms.append(clip_grad_norm_([extra, *model.parameters()], 0.1, order))
        sgd(model).step()
        return norms, extra.grad

    same_script(script)


@distributed
def test_torch_clip_finds_an_overflow_in_another_ranks_shard():
    _, model = pair()
    backward(model, 0)
    next(model.parameters()).grad[0] = float("inf") if dist.get_rank() else 0
    with refused(model, RuntimeError, "non-finite"):
        clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)


@distributed
def test_torch_clip_is_unchanged_for_other_models():
    def clipped():
        net = seeded()
        backward(net, 0)
        norm = clip_grad_norm_(net.parameters(), 0.1, foreach=True)
        return (
            norm,
            get_total_norm(net.head.bias),
            get_total_norm([]),
            [param.grad for param in net.parameters()],
        )

    before = clipped()
    _, model = pair()
    backward(model, 0)
    if dist.get_rank() == 0:  # so no other rank is asked
        torch.testing.assert_close(clipped(), before, rtol=0, atol=0)


@distributed
def test_clip_of_a_module_inside_a_unit():
    assert_refused(
        lambda m: clip_grad_norm_(m.head.parameters(), 1), ShardedError, "no gradient of its own", FLAT
    )


# Parts of a unit, used outside its forward


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.head(batch()),
        lambda model: model.module(batch()),
        lambda model: model.blocks[0].module(batch()),
        lambda model: model.blocks[0].up(batch()),
        lambda model: model.head.state_dict(),
        lambda model: model.module.state_dict(),
        lambda model: model.head.load_state_dict(nn.Linear(WIDTH, 3).state_dict()),
    ],
)
@distributed
def test_plain_submodule_outside_forward(use):
    assert_refused(use, ShardedError, "sharded.*summon_full_params", transports=["shm"])


@distributed
def test_weight_outside_forward():
    plain, model = pair()
    weight = model.head.weight
    uses = [
        weight.norm,
        weight.tolist,
        weight.detach,
        lambda: weight.data,
        lambda: weight.T,
        lambda: weight[0],
        lambda: batch() @ weight.t(),
        lambda: torch.cat([batch(), weight]),
        lambda: torch.zeros(3, WIDTH).copy_(weight),
        lambda: setattr(weight, "data", torch.zeros(3, WIDTH)),
        lambda: nn.init.normal_(weight),
        model.head.reset_parameters,
    ]
    for use in uses:
        with refused(model, ShardedError, "summon_full_params") as caught:
            use()
    assert_expected_inline(
        str(caught.value),
        """The parameter `head.weight` is sharded, and its values are not here. Use it in the forward of the unit that holds it, or inside `with FullyShardedDataParallel.summon_full_params(model):` on all ranks.""",
    )
    assert_expected_inline(
        f"{weight!r}, {weight.shape}, {weight.device}, {weight.requires_grad}",
        """Sharded parameter of shape (3, 7) and dtype torch.float32, torch.Size([3, 7]), cpu, True""",
    )
    trains_on(plain, model)


@distributed
def test_weight_of_an_inner_unit_in_the_roots_forward():
    def misuse(model):
        with model.head.register_forward_pre_hook(lambda _, args: args[0] * model.blocks[0].norm.weight):
            backward(model, 0)

    assert_refused(misuse, ShardedError, "`blocks.0.norm.weight` is sharded")


@distributed
def test_forward_may_ask_about_an_inner_units_weight():
    def script(model):
        model.stem.register_forward_pre_hook(lambda _, args: args[0].to(model.blocks[0].up.weight.dtype))
        train(model)
        assert not any(type(param).__name__.startswith("_") for param in model.parameters())

    same_script(script)


@distributed
def test_freezing_part_of_a_flat_parameter():
    def freeze_each(model):
        for _, param in model.head.named_parameters():
            param.requires_grad = False

    for misuse in freeze_each, lambda model: model.head.requires_grad_(False):
        assert_refused(
            misuse, ShardedError, "`head.weight` cannot be frozen or unfrozen alone", FLAT, ["shm"]
        )
    _, model = pair()
    model.head.requires_grad_(True)
    assert [name for name, _ in model.head.named_parameters()] == ["weight", "bias"]
    assert not model.requires_grad_(False).head.weight.requires_grad


@distributed
def test_gradients_of_parameters_from_autograd_grad():
    assert_refused(
        lambda m: torch.autograd.grad(loss(m), list(m.parameters())), RuntimeError, "Call backward"
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.func.vmap(model)(batch()),
        lambda model: torch.func.jacrev(model)(batch()),
        lambda model: torch.func.jvp(model, (batch(),), (batch(),)),
    ],
    ids=["vmap", "jacrev", "jvp"],
)
@distributed
def test_torch_func_around_a_unit(transform):
    assert_refused(transform, RuntimeError, "torch.func.*inside the unit's forward")


@distributed
def test_backward_inside_summon():
    def forward_inside(model):
        with FSDP.summon_full_params(model):
            backward(model, 0)

    def forward_before(model):
        value = loss(model)
        with FSDP.summon_full_params(model):
            value.backward()

    for misuse in forward_inside, forward_before:
        assert_refused(misuse, RuntimeError, "inside summon_full_params")


# Copies, and changes to the model's structure


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, pickle.dumps, lambda module: torch.save(module, io.BytesIO())]
)
@distributed
def test_copies(clone):
    for part in lambda m: m, lambda m: m.module, lambda m: m.head, lambda m: nn.Sequential(m.blocks[0]):
        assert_refused(
            lambda model, part=part: clone(part(model)), ShardedError, "state_dict", transports=["shm"]
        )


@pytest.mark.parametrize(
    "part", [lambda m: m, lambda m: m.module, lambda m: m.blocks[0], lambda m: m.blocks[0].module]
)
@distributed
def test_wrapping_twice(part):
    assert_refused(lambda model: FSDP(part(model)), ValueError, "already wrapped", transports=["shm"])


@distributed
def test_wrapping_in_ddp():
    assert_refused(nn.parallel.DistributedDataParallel, ShardedError, "DistributedDataParallel")


@distributed
def test_wrapping_a_module_of_a_unit_afterwards():
    def check(plain, model):
        FSDP(model.head)  # its parameters stay the root's, as if they were tied
        trains_on(plain, model)

    for_each_setting(check, transports=["shm"])


@pytest.mark.parametrize(
    "add",
    [
        lambda model: setattr(model, "head", nn.Linear(WIDTH, 3)),
        lambda model: setattr(model.module, "head", nn.Linear(WIDTH, 3)),
        lambda model: model.blocks.append(Block()),
        lambda model: model.blocks[0].up.register_parameter("adapter", nn.Parameter(torch.ones(2))),
    ],
)
@distributed
def test_parameters_added_after_wrapping(add):
    def check(_, model):
        add(model)
        with refused(model, RuntimeError, "`(head|blocks).*` was added after wrapping"):
            train(model)

    for_each_setting(check, transports=["shm"])


@distributed
def test_new_module_that_is_wrapped_too():
    def script(model):
        torch.manual_seed(1)
        head = nn.Linear(WIDTH, 2)
        model.head = FSDP(head) if isinstance(model, FSDP) else head
        train(model)

    same_script(script, modes=ORIG)


@distributed
def test_ignored_parameters_are_not_taken_for_added_ones():
    net = seeded()
    model, before = shard(net, ignored_modules=[net.head]), net.head.bias.detach().clone()
    train(model)
    assert not torch.equal(net.head.bias, before)


@distributed
def test_setting_an_attribute_reaches_the_module():
    class Tempered(Net):
        temperature = 1.0

        def forward(self, x):
            return super().forward(x) / self.temperature

    def script(model):
        model.temperature = 4.0
        train(model)

    same_script(script, Tempered, transports=["shm"])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: nn.utils.parametrize.register_parametrization(model.head, "bias", nn.Tanh()),
        lambda model: torch.nn.utils.prune.identity(model.head, "bias"),
        lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(30))),
        lambda model: setattr(model.blocks[0].up, "weight", model.blocks[1].up.weight),
    ],
    ids=["parametrized", "pruned", "resized", "tied"],
)
@distributed
def test_parameters_changed_after_wrapping(change):
    def check(_, model):
        with pytest.raises(RuntimeError, match=r"before wrapping|summon_full_params|must keep its shape"):
            change(model)
            train(model)

    for_each_setting(check, transports=["shm", "p2p"])


# A forward that writes to its parameters


def _clamp(layer):
    with torch.no_grad():
        layer.weight.clamp_(-0.01, 0.01)


WRITES = {
    "in_place": _clamp,
    "through_data": lambda layer: layer.weight.data[0].zero_(),
    "data_assigned": lambda layer: setattr(layer.weight, "data", layer.weight.data.sign()),
    "replaced": lambda layer: setattr(layer, "bias", nn.Parameter(torch.zeros(11))),
    "max_norm": lambda layer: nn.functional.embedding(torch.arange(11), layer.weight, max_norm=0.01),
    "initialised": lambda layer: layer.reset_parameters(),
}


@pytest.mark.parametrize("write", WRITES)
@distributed
def test_forward_that_writes_to_its_parameters(write):
    def check(plain, model):
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            hook = model.blocks[1].up.register_forward_pre_hook(
                lambda layer, _: (WRITES[write](layer), None)[1]
            )
            with refused(model, RuntimeError, "its own parameter.*between steps"), hook, mode():
                model(batch())
        trains_on(plain, model)

    for_each_setting(check)
    for_each_setting(check, transports=["auto"], sharding_strategy=ShardingStrategy.NO_SHARD)


# Plain modules inside a flat unit


@distributed
def test_removing_a_parameter_from_a_flat_one():
    assert_refused(lambda model: setattr(model.head, "bias", None), ShardedError, "cannot be removed", FLAT)


@distributed
def test_casting_part_of_a_flat_parameter():
    def misuse(model):
        model.blocks[0].norm.double()
        try:
            loss(model)
        finally:
            model.blocks[0].norm.float()

    assert_refused(misuse, RuntimeError, r"`blocks.0.norm.weight` is now torch.float64", FLAT)


@distributed
def test_functional_call_is_not_ignored():
    def misuse(model):
        torch.func.functional_call(model, {"head.bias": torch.ones(3)}, batch())

    def check(plain, model):
        optimizer = sgd(model)
        with pytest.raises(RuntimeError, match="was replaced"):
            misuse(model)
        train(plain), train(model, optimizer=optimizer)
        assert_same_params(model, plain)

    for_each_setting(check, transports=["shm"])


@distributed
def test_optimizers_are_known_by_the_words_of_their_names():
    model = shard(Net(), use_orig_params=True)
    backward(model, 0)
    for name in "FusedLAMB", "Lars", "MuonWithAuxAdam", "GaLoreAdamW":
        with refused(model, RuntimeError, f"{name} needs whole tensors"):
            type(name, (torch.optim.SGD,), {})(model.parameters()).step()
    for name in "LambdaSGD", "ScalarsSGD":
        type(name, (torch.optim.SGD,), {})(model.parameters()).step()
