"""Misuse on all ranks alike is right, or refused with its cause and cure. Either way the model trains on."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.utils.prune
from common import WIDTH, Block, Net, assert_same_params, batch, loss, pair, seeded, shard
from replica import (
    FLAT,
    ORIG,
    assert_refused,
    backward,
    for_each_misuse,
    for_each_setting,
    no_sync,
    refused,
    same_script,
    sgd,
    train,
    trains_on,
)
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed

# Parts of a unit, used outside its forward


@distributed
def test_forward_may_ask_about_an_inner_units_weight():
    def script(model):
        model.stem.register_forward_pre_hook(lambda _, args: args[0].to(model.blocks[0].up.weight.dtype))
        train(model)
        assert not any(type(param).__name__.startswith("_") for param in model.parameters())

    same_script(script)


@distributed
def test_freezing_part_of_a_flat_parameter():
    def misuse(model):
        model.head.requires_grad_(False)
        try:
            with torch.no_grad():  # as PEFT does for a reference adapter
                model(batch())
            loss(model)
        finally:
            model.head.requires_grad_(True)

    assert_refused(misuse, ShardedError, "`head.weight` cannot be frozen or unfrozen alone", FLAT)
    _, model = pair()
    model.head.requires_grad_(True)
    assert [name for name, _ in model.head.named_parameters()] == ["weight", "bias"]
    assert not model.requires_grad_(False).head.weight.requires_grad


@distributed
def test_gradients_of_parameters_from_autograd_grad():
    assert_refused(
        lambda m: torch.autograd.grad(loss(m), m.head.weight, allow_unused=True),
        RuntimeError,
        "[cC]all backward",
    )
    assert_refused(
        lambda m: torch.autograd.grad(loss(m), list(m.parameters())), RuntimeError, "Call backward"
    )


@pytest.mark.filterwarnings("ignore:Using backward")
@distributed
def test_penalty_on_the_gradients_of_parameters():
    def misuse(model):
        loss(model).backward(create_graph=True)
        (
            loss(model)
            + sum(param.grad.square().sum() for param in model.parameters() if param.grad is not None)
        ).backward()

    def accumulate(model, step):
        with no_sync(model):
            loss(model, step=step).backward(create_graph=True)
        for _ in range(2):
            loss(model, step=9).backward(create_graph=True)

    assert_refused(misuse, RuntimeError, "`.grad` of a sharded parameter cannot be differentiated")
    same_script(lambda model: train(model, accumulate))
    same_script(lambda model: train(model, lambda m, _: loss(m).backward(create_graph=True)))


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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("record", [torch.jit.trace, torch.export.export])
@distributed
def test_tracing_and_exporting(record):
    assert_refused(
        lambda model: record(model, (batch(),)), ShardedError, "torch.export.*not wrapped", transports=["shm"]
    )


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
def test_printing_containers_of_placeholders():
    net = Net()
    net.listed, net.named = nn.ParameterList([torch.ones(2, 3)]), nn.ParameterDict({"gain": torch.ones(4)})
    text = str(shard(net))
    assert "size 2x3" in text and "FloatTensor of size 4" in text


@distributed
def test_wrapping_in_ddp():
    for part in lambda m: m, lambda m: m.module, nn.Sequential:
        assert_refused(
            lambda model, part=part: nn.parallel.DistributedDataParallel(part(model)),
            ShardedError,
            "DistributedDataParallel",
            transports=["shm"],
        )
    nn.parallel.DistributedDataParallel(Net())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@distributed
def test_what_wrapping_would_disable():
    net = Net()
    net.head.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ValueError, match=r"`head\.bias` has a hook.*use_orig_params=True"):
        shard(net)
    net.stem = torch.jit.script(net.stem)
    with pytest.raises(ValueError, match=r"`stem\.weight` belongs to a TorchScript module"):
        shard(net, use_orig_params=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@distributed
def test_torchscript_module_without_parameters():
    def make():
        net = Net()
        net.blocks[0].up = nn.Sequential(net.blocks[0].up, torch.jit.script(nn.Tanh()))
        return net

    same_script(
        lambda model: (train(model), len(list(model.blocks[0].up.parameters()))), make, transports=["shm"]
    )


@distributed
def test_wrapping_a_module_of_a_unit_afterwards():
    def check(plain, model):
        FSDP(model.head)  # its parameters stay the root's, as if they were tied
        trains_on(plain, model)

    for_each_setting(check, transports=["shm"])


def _add_adapter(layer):
    layer.adapter = nn.Parameter(torch.ones(11))
    layer.register_forward_hook(lambda layer, _, output: output * layer.adapter)


@pytest.mark.parametrize(
    "add",
    [
        lambda model: setattr(model, "head", nn.Linear(WIDTH, 3)),
        lambda model: setattr(model.module, "head", nn.Linear(WIDTH, 3)),
        lambda model: model.blocks.append(Block()),
        lambda model: model.blocks.insert(1, Block()),
        lambda model: _add_adapter(model.blocks[0].up),
    ],
)
@distributed
def test_parameters_added_after_wrapping(add):
    def check(_, model):
        add(model)
        with refused(model, RuntimeError, "`(head|blocks|up).*` in .* was added after wrapping"):
            backward(model, 0)  # whether an optimizer or the program would update it

    for_each_misuse(check, transports=["shm"])


@distributed
def test_added_module_that_is_unfrozen_later():
    _, model = pair()
    model.head = nn.Linear(WIDTH, 3).requires_grad_(False)
    optimizer = sgd(model)
    train(model, optimizer=optimizer)
    model.head.requires_grad_(True)
    with refused(model, RuntimeError, "was added after wrapping"):
        train(model, optimizer=optimizer)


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

    for_each_misuse(check, transports=["shm", "collective"])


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
    "numpy": lambda layer: layer.weight.detach().numpy().__imul__(-1),
    "running_statistics": lambda layer: nn.functional.batch_norm(
        torch.randn(4, 11), layer.bias.detach(), torch.ones(11), training=True
    ),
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

    for_each_misuse(check)
    for_each_misuse(check, transports=["auto"], sharding_strategy=ShardingStrategy.NO_SHARD)


@distributed
def test_write_that_leaves_no_sign_is_found_within_one_audit_period():
    def write(layer, _):  # past `Weight.detach`, as a custom kernel is
        torch.Tensor.detach(layer.weight).numpy()[0] += 1

    def check(_, model):
        with model.blocks[1].up.register_forward_pre_hook(write), refused(model, RuntimeError, "`blocks.1`"):
            for _ in range(8):
                model(batch())

    for_each_misuse(check)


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

    for_each_misuse(check, transports=["shm"])
