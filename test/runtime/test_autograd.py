"""Outputs, missing gradients, hooks and several models give the plain model's result."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from common import WIDTH, Block, Net, batch, loss, net_with, pair, whole_grads
from replica import ORIG, average, backward, for_each_setting, same_script, same_training, sgd, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat.testing import distributed
from fsdp_flat.wrap import ModuleWrapPolicy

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
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None or not ours.numel())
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
def test_a_parameter_with_a_hook_can_be_asked_for():
    def script(model):
        params = list(model.blocks[1].parameters())
        for param in model.parameters():
            param.register_hook(lambda grad: grad * 2)
        train(model, lambda model, step: loss(model, step=step).backward(inputs=params))
        calls = []
        torch.autograd.graph.register_multi_grad_hook(params, lambda _: calls.append(1))
        train(model)
        return calls

    def check(_, model):
        param = next(model.parameters())
        param.register_hook(lambda grad: grad * 2)
        x = batch().requires_grad_()
        assert torch.autograd.grad(model(x).sum(), x)[0].any()
        with pytest.raises(RuntimeError, match="cannot return the gradients of the sharded parameters"):
            torch.autograd.grad(loss(model), [param], allow_unused=True)

    same_script(script)
    for_each_setting(check)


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


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
@distributed
def test_accumulate_hooks_run_once_for_each_gradient(set_to_none, penalty):
    def script(model):
        seen = collections.Counter()
        for name, param in model.named_parameters():
            if "bias" in name:
                param.register_hook(lambda grad: grad * 2)
            param.register_post_accumulate_grad_hook(
                lambda p, name=name: (p.grad.mul_(0.5), seen.update([name]))[1]
            )
        optimizer = sgd(model)
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            value = model(batch(step=step), with_head=step % 2 == 0).square().mean()
            if penalty:
                value = value + sum(param.square().sum() for param in model.parameters())
            value.backward()
            average(model)
            optimizer.step()
        held = {name for name, param in model.named_parameters() if param.numel()}
        assert seen.keys() == held
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, dict(seen))
        return {name: count for each in everyone for name, count in each.items()} | seen

    def forward(self, x, with_head):
        x = self.blocks[2](self.blocks[1](self.blocks[0](self.blocks[0](self.stem(x)))))
        return self.head(x) if with_head else x

    same_script(script, net_with(forward), modes=ORIG)


@distributed
def test_accumulate_hooks_under_no_sync_and_after_a_failure():
    def check(_, model):
        seen, param = [], next(model.parameters())
        hook = param.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad is not None))
        with model.no_sync():
            backward(model, 0)
        backward(model, 1)
        assert seen == [True] * 2
        x = batch().requires_grad_()
        x.register_hook(lambda _: 1 / 0)
        doubled = x * 2
        with pytest.raises(ZeroDivisionError):
            model(doubled).sum().backward()
        backward(model, 2)
        assert seen == [True] * 3
        hook.remove()
        backward(model, 3)
        assert seen == [True] * 3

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
