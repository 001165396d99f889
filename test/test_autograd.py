"""Whatever autograd allows gives the plain model's result, on each transport and with either kind of parameter."""

import contextlib
import copy
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from common import WIDTH, Block, Net, batch, loss, pair, whole_grads
from replica import ORIG, average, backward, for_each_setting, no_sync, same_script, same_training, sgd, train
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy
from fsdp_flat.testing import distributed
from fsdp_flat.wrap import ModuleWrapPolicy


def net_with(forward=None, block=None):
    """A `Net` with another forward, or another forward for its blocks."""

    def make():
        net = type("Variant", (Net,), {"forward": forward or Net.forward})()
        for each in net.blocks if block else ():
            each.__class__ = type("Variant", (Block,), {"forward": block})
        return net

    return make


def collect(found):
    def register(function):
        found.append(pytest.param(function, id=function.__name__))
        return function

    return register


# What a training loop does with the model

STEPS = []
a_step = collect(STEPS)


@a_step
def two_forwards_one_backward(model, step):
    (loss(model, step=step) + loss(model, step=step + 9)).backward()


@a_step
def backwards_in_any_order(model, step):
    losses = [loss(model, step=step + part) for part in range(3)]
    for index in (1, 2, 0):
        losses[index].backward()


@a_step
def one_forward_one_backward_pipeline(model, step):
    pending = [loss(model, step=step)]
    for part in range(2):
        pending.append(loss(model, step=10 + part))
        pending.pop(0).backward()
    pending.pop().backward()


@a_step
def output_fed_back(model, step):
    first = model(batch(step=step))
    model(first.repeat(1, 3)[:, :WIDTH]).square().mean().backward()


@a_step
def retained_graph(model, step):
    out = model(batch(step=step))
    out[:, 0].mean().backward(retain_graph=True)
    with torch.no_grad():
        model(batch(step=9))
    out[:, 1:].square().mean().backward()


@a_step
def dropped_graphs(model, step):
    model(batch(step=8))
    value, kept = loss(model, step=step), model(batch(step=9))
    value.backward()
    return kept.detach()


@a_step
def evaluation_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    with torch.inference_mode():
        seen = model.eval()(batch(step=9))
    model.train()
    value.backward()
    return seen


@a_step
def summon_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    with FSDP.summon_full_params(model):
        seen = model.head.weight.detach().clone()
    state = model.state_dict()
    value.backward()
    return seen, state["stem.bias"].clone()


@a_step
def adversarial_input(model, step):
    x = batch(step=step).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().mean(), x)
    assert all(param.grad is None for param in model.parameters())
    model(x.detach() + 0.1 * slope).square().mean().backward()
    return slope


@a_step
def input_gradient_between_accumulations(model, step):
    with no_sync(model):
        backward(model, step)
    x = batch(step=9).requires_grad_()
    model(x).sum().backward(inputs=[x])
    backward(model, step + 5)
    torch.autograd.grad(model(x).sum(), x)
    return x.grad


@a_step
def second_derivative(model, step):
    x = batch(step=step).requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    second.square().mean().mul(0.01).backward()
    return second.detach()


@a_step
def jacobian(model, step):
    backward(model, step)
    return torch.autograd.functional.jacobian(model, batch(step=step)[:1])


@a_step
def batched_gradients(model, step):
    backward(model, step)
    return torch.autograd.functional.jacobian(model, batch(step=step)[:1], vectorize=True)


@a_step
def forward_mode(model, step):
    with forward_ad.dual_level():
        out = forward_ad.unpack_dual(model(forward_ad.make_dual(batch(step=step), batch(step=9))))
    (out.primal.square().mean() + out.tangent.square().mean()).backward()
    return out.tangent.detach()


@a_step
def backward_into_one_unit(model, step):
    loss(model, step=step).backward(inputs=list(model.blocks[1].parameters()))


@a_step
def several_roots(model, step):
    outs = [model(batch(step=step + part)) for part in range(2)]
    torch.autograd.backward(outs, [torch.full_like(out, 0.01) for out in outs])


@a_step
def output_edited_in_place(model, step):
    model(batch(step=step)).mul_(0.5).relu_().sum().div(10).backward()


@a_step
def whole_model_checkpointed(model, step):
    x = batch(step=step).requires_grad_()
    checkpoint(model, x, use_reentrant=bool(step % 2)).square().mean().backward()
    return x.grad


@a_step
def activations_saved_on_cpu(model, step):
    with torch.autograd.graph.save_on_cpu():
        value = loss(model, step=step)
    value.backward()


@a_step
def inner_units_called_directly(model, step):
    model.blocks[0](model.blocks[2](batch(step=step))).square().mean().backward()
    backward(model, step)


@a_step
def weight_decay_in_the_loss(model, step):
    before = sum(param.square().sum() for param in model.parameters())
    value = loss(model, step=step)
    after = sum(param.square().sum() for param in model.parameters())
    (value + 0.1 * (before if step % 2 else after)).backward()


@a_step
def weight_decay_in_the_loss_under_no_sync(model, step):
    for context in no_sync(model), contextlib.nullcontext():
        with context:
            value = loss(model, step=step)
            (value + 0.1 * sum(param.square().sum() for param in model.parameters())).backward()


@a_step
def gradients_scaled_by_hand(model, step):
    backward(model, step)
    for param in model.parameters():
        param.grad = param.grad * 0.5
    backward(model, step + 5)
    for param in model.parameters():
        param.grad.data = param.grad.data / 2
    backward(model, step + 6)


@a_step
def only_the_forward_under_no_sync(model, step):
    with no_sync(model):
        value = loss(model, step=step)
    value.backward()


@a_step
def gradients_zeroed_under_no_sync(model, step):
    with no_sync(model):
        backward(model, 9)
        model.zero_grad(set_to_none=bool(step % 2))
        backward(model, 8)
    backward(model, step)


@a_step
def unit_frozen_for_a_step(model, step):
    model.blocks[step].requires_grad_(False)
    backward(model, step)
    model.requires_grad_(True)


@a_step
def under_autocast(model, step):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            seen = model(batch(step=9))
        torch.clear_autocast_cache()  # or the plain model would train on casts without a graph
        value = loss(model, step=step)
    value.backward()
    return seen


@a_step
def discarded_edit_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    if isinstance(model, FSDP):
        with FSDP.summon_full_params(model, writeback=False), torch.no_grad():
            model.head.weight.zero_()
    value.backward()


@distributed
def test_forward_that_turns_gradients_on_under_no_grad():
    def work(model, step):
        with torch.no_grad():
            out = model(batch(step=step))
        out.square().mean().backward()

    same_training(work, net_with(torch.enable_grad()(Net.forward)))


@pytest.mark.parametrize("work", STEPS)
@distributed
def test_step(work):
    same_training(work)
    same_training(work, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, transports=["p2p"], modes=ORIG)


@distributed
def test_weight_decay_in_the_loss_without_sharding():
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "transports": ["auto"]}
    same_training(weight_decay_in_the_loss_under_no_sync, **options)


# What a model's forward does with its units

FORWARDS = []
a_forward = collect(FORWARDS)


@a_forward
def units_reused_and_reordered(self, x):
    self.calls = getattr(self, "calls", -1) + 1
    for index in [(0, 1, 0, 2, 0), (2, 1), (1, 1, 1)][self.calls]:
        x = self.blocks[index](x)
    return self.head(self.stem(x))


@a_forward
def parallel_branches(self, x):
    x = self.stem(x)
    return self.head(sum(block(x) for block in self.blocks))


@a_forward
def output_of_a_unit_unused(self, x):
    x = self.stem(x)
    self.blocks[0](x)
    return self.head(self.blocks[2](self.blocks[1](x).detach() + x))


@a_forward
def output_of_a_unit_used_by_one_rank(self, x):
    outs = [block(self.stem(x)) for block in self.blocks]
    return self.head(outs[dist.get_rank()])


@a_forward
def root_parameters_used_by_one_rank(self, x):
    x = self.blocks[1](self.blocks[0](x))
    return self.head(x) if dist.get_rank() else x


@a_forward
def teacher_pass_without_gradients(self, x):
    with torch.no_grad():
        target = self.blocks[1](self.blocks[0](x.flip(0)))
    return self.head(self.blocks[1](self.blocks[0](self.stem(x))) - target)


@a_forward
def forces_from_an_energy(self, x):
    x = x.clone().requires_grad_()
    energy = Net.forward(self, x).sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


@a_forward
def backward_inside_forward(self, x):
    self.blocks[0](self.stem(x)).square().mean().backward()
    return self.head(self.blocks[1](self.stem(x)))


@a_forward
def checkpoints_around_several_units(self, x):
    x = checkpoint(lambda h: self.blocks[1](self.blocks[0](self.stem(h))), x, use_reentrant=False)
    return checkpoint(lambda h: self.head(self.blocks[2](h)), x, use_reentrant=True)


@a_forward
def nested_checkpoints(self, x):
    def middle(h):
        return checkpoint(
            self.blocks[1], checkpoint(self.blocks[0], h, use_reentrant=False), use_reentrant=True
        )

    return self.head(checkpoint(middle, self.stem(x), use_reentrant=True))


@a_forward
def unit_given_an_empty_batch(self, x):
    x = self.stem(x)
    routed = self.blocks[0](x[: dist.get_rank()])
    return self.head(torch.cat([routed, self.blocks[1](x)]))


@pytest.mark.parametrize("forward", FORWARDS)
@distributed
def test_forward(forward):
    same_training(make=net_with(forward))


# What a unit's forward does with its weights

BLOCKS = []
a_block = collect(BLOCKS)


@a_block
def returns_early_on_one_rank(self, x):
    return x if dist.get_rank() else Block.forward(self, x)


@a_block
def edits_its_input(self, x):
    return x.add_(self.down(self.up(x.clone()).tanh()))


@a_block
def uses_views_of_weights(self, x):
    first, second = self.up.weight.split([4, 7])
    return x @ second.T * first[1] + self.down.weight[:, ::2].sum(1) + self.norm.weight.detach() * x


@a_block
def uses_weights_through_data(self, x):
    return Block.forward(self, x) * self.norm.weight.data + self.up.weight.data.abs().mean()


@a_block
def takes_a_gradient_of_its_input(self, x):
    (slope,) = torch.autograd.grad(self.up(x).tanh().sum(), x, create_graph=True)
    return Block.forward(self, x) + slope


@a_block
def adapts_its_weights(self, x):
    (slope,) = torch.autograd.grad(self.up(x).square().mean(), self.up.weight, create_graph=True)
    return x + self.down(nn.functional.linear(x, self.up.weight - 0.1 * slope))


@a_block
def calls_a_module_functionally(self, x):
    halved = {name: param / 2 for name, param in self.up.named_parameters()}
    return x + self.down(torch.func.functional_call(self.up, halved, x))


@a_block
def maps_over_the_batch(self, x):
    return torch.func.vmap(functools.partial(Block.forward, self))(x)


@a_block
def takes_a_forward_jacobian(self, x):
    return x + torch.func.jacfwd(lambda row: self.down(self.up(row).tanh()))(x[0]).sum(0)


@a_block
def takes_a_reverse_jacobian(self, x):
    return Block.forward(self, x) + torch.func.jacrev(functools.partial(Block.forward, self))(x[0]).sum(0)


@a_block
def takes_gradients_per_sample(self, x):
    return x + torch.func.vmap(torch.func.grad(lambda row: self.up(row).tanh().sum()))(x)


@a_block
def checkpoints_itself(self, x):
    return checkpoint(Block.forward, self, x, use_reentrant=False)


@a_block
def checkpoints_itself_reentrantly(self, x):
    return checkpoint(Block.forward, self, x, use_reentrant=True)


@a_block
def checkpoints_a_closure(self, x):
    return checkpoint(lambda: Block.forward(self, x), use_reentrant=False)


@a_block
def checkpoints_with_keywords(self, x):
    return checkpoint(functools.partial(Block.forward, self), x=x, use_reentrant=False)


@a_block
def checkpoints_a_weight(self, x):
    hidden = checkpoint(nn.functional.linear, x, self.up.weight, use_reentrant=True)
    return x + checkpoint(nn.functional.linear, hidden, self.down.weight, use_reentrant=False)


@a_block
def closes_over_a_weight_in_a_reentrant_checkpoint(self, x):
    weight = self.up.weight
    return x + self.down(checkpoint(lambda h: h @ weight.T, x, use_reentrant=True))


@a_block
def saves_activations_on_cpu(self, x):
    with torch.autograd.graph.save_on_cpu():
        return Block.forward(self, x)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight  # past autograd's back
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weight, (grad * ctx.x).sum(0)


@a_block
def hides_a_weight_in_a_function(self, x):
    return _Scale.apply(Block.forward(self, x), self.norm.weight)


@a_block
def hooks_its_weight(self, x):
    weight = self.up.weight.view_as(self.up.weight)
    weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return x + self.down(x @ weight.T)


@pytest.mark.parametrize("block", BLOCKS)
@distributed
def test_block(block):
    same_training(make=net_with(block=block))


# Outputs


@dataclasses.dataclass(frozen=True, slots=True)
class Boxed:
    value: torch.Tensor


@pytest.mark.parametrize(
    ("box", "unbox"),
    [
        pytest.param(Boxed, lambda out: out.value, id="dataclass"),
        pytest.param(lambda x: {"a": [None, (x, 1)]}, lambda out: out["a"][1][0], id="nested"),
        pytest.param(lambda x: lambda: x, lambda out: out(), id="closure"),
        pytest.param(
            lambda x: torch.distributions.Normal(x, 1), lambda out: out.rsample(), id="distribution"
        ),
    ],
)
@distributed
def test_output_in_any_container(box, unbox):
    def forward(self, x):
        for block in self.blocks:
            x = unbox(block(x))
        return box(self.head(x))

    make = net_with(forward, lambda self, x: box(Block.forward(self, x)))
    same_training(lambda model, step: unbox(model(batch(step=step))).square().mean().backward(), make)


@distributed
def test_outputs_that_are_weights_or_views_of_them():
    def forward(self, x):
        weights = [block(x) for block in self.blocks]  # all alive at once, in buffers of one size
        for weight, rows in weights:
            x = (x @ weight.T)[:, :WIDTH] * rows.sum(0)
        return x, self.head.weight

    def work(model, step):
        x, head = model(batch(step=step))
        (x @ head.T).square().mean().backward()

    same_training(work, net_with(forward, lambda self, x: (self.up.weight, self.up.weight[1:3])))


@distributed
def test_loss_left_on_an_attribute():
    def block(self, x):
        self.extra = self.up(x).square().mean()
        return x.detach() + 1

    def work(model, step):
        model(batch(step=step))
        for each in model.blocks:
            each.extra.backward()

    same_training(work, net_with(block=block))


# Gradients that are not there


@distributed(world_size=3)
def test_unused_parameter_has_no_gradient_and_one_that_some_ranks_use_has_the_average():
    def block(self, x):
        return x + self.up(x)[:, :WIDTH] if dist.get_rank() == 1 else x

    def check(plain, model):
        for each in plain, model:
            backward(each, 0)
            average(each)
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in plain.parameters()]
        assert model.blocks[0].down.weight.grad is None
        torch.testing.assert_close(whole_grads(model), whole_grads(plain))

    for_each_setting(check, net_with(block=block), ORIG)


@distributed
def test_freezing_single_parameters_between_steps():
    def work(model, step):
        for index, param in enumerate(model.parameters()):
            param.requires_grad = (index + step) % 3 != 0
        backward(model, step)

    same_script(lambda m: train(m, work, 4, torch.optim.AdamW(m.parameters(), eps=1e-3)), modes=ORIG)


@distributed
def test_reentrant_checkpoints_of_a_unit_whose_own_weights_one_rank_uses():
    def block(self, x):
        return x + self.down(self.up(self.norm(x) if dist.get_rank() else x))

    def forward(self, x):
        x = self.stem(x)
        for each in self.blocks:
            x = checkpoint(each, x, use_reentrant=True)
        return self.head(x)

    same_training(make=net_with(forward, block), auto_wrap_policy=ModuleWrapPolicy([Block, nn.Linear]))


# Hooks


@distributed
def test_gradient_hooks_from_before_wrapping_see_whole_gradients():
    def make():
        net = Net()
        mask = torch.rand(11, WIDTH) < 0.5
        net.blocks[1].up.weight.register_hook(lambda grad: grad * mask)
        return net

    same_training(make=make)


@distributed
def test_gradient_hooks_on_what_the_optimizer_sees():
    def script(model):
        for param in model.parameters():
            param.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        train(model)

    same_script(script)


@distributed
def test_module_hooks():
    def script(model):
        seen = []
        for module in model.blocks[1], model.blocks[0].up, model.head:
            module.register_forward_pre_hook(lambda _, args: args[0] * 0.9)
            module.register_full_backward_hook(lambda _, into, out: seen.append(out[0].clone()))
        model.head.register_forward_hook(lambda head, *_: seen.append(head.weight.detach().clone()))
        train(model)
        return seen

    same_script(script)


@distributed
def test_optimizer_in_backward_hooks():
    def check(plain, model):
        optimizers = {param: torch.optim.SGD([param], lr=0.05) for param in model.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in optimizers:
            param.register_post_accumulate_grad_hook(step)
        for index in range(3):
            backward(model, index)
        train(plain)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())

    for_each_setting(check)


@distributed
def test_gradients_that_the_program_keeps_do_not_change():
    def check(_, model):
        backward(model, 0)
        kept = [param.grad for param in model.parameters()]
        want = copy.deepcopy(kept)
        train(model)
        torch.testing.assert_close(kept, want, rtol=0, atol=0)

    for_each_setting(check)


# Two models


@distributed
def test_generator_and_discriminator():
    def script(generator, critic):
        optimizers = sgd(generator), sgd(critic)
        for step in range(3):
            fake = generator(batch(step=step)).repeat(1, 3)[:, :WIDTH]
            optimizers[1].zero_grad()
            (critic(fake.detach()).sigmoid().mean() - critic(batch(step=9)).sigmoid().mean()).backward()
            average(critic)
            optimizers[1].step()
            critic.requires_grad_(step % 2 == 0)
            optimizers[0].zero_grad()
            critic(fake).sigmoid().mean().neg().backward()
            critic.requires_grad_(True)
            average(generator)
            optimizers[0].step()
        return generator.state_dict(), critic.state_dict()

    def check(plain, model):
        plain_critic, critic = pair(transport="p2p")
        torch.testing.assert_close(script(model, critic), script(plain, plain_critic))

    for_each_setting(check)


@distributed
def test_freezing_between_forward_and_backward():
    def work(model, step):
        value = loss(model, step=step)
        model.blocks[1].requires_grad_(False)
        value.backward()
        model.blocks[1].requires_grad_(True)

    same_training(work)
