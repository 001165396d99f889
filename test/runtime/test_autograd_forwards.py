"""Whatever a forward does with its units and weights gives the plain model's result."""

import functools

import pytest
import torch
import torch.distributed as dist
from common import Block, Net, net_with
from replica import collect, same_training
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat.testing import distributed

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
