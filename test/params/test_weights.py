"""The weights that a forward gets behave as the plain model's parameters, or refuse."""

import pytest
import torch
from common import WIDTH, Block, batch, net_of, pair
from holding import Holding, train_and_predict
from replica import FLAT, ORIG, assert_refused, backward, for_each_setting, refused, same_script, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed

# What a forward asks about a weight


class Gained(nn.Parameter):
    def scaled(self):
        return self * self._gain


class Asking(Block):
    def forward(self, x):
        def run(h):
            weight = self.norm.weight
            scale = weight.scaled() if isinstance(weight, Gained) else getattr(weight, "later", 1)
            return Block.forward(self, h) * scale

        return checkpoint(run, x, use_reentrant=True)


@distributed
def test_class_and_attributes_of_a_parameter():
    def make():
        net = net_of(Asking)
        net.blocks[1].norm.weight = Gained(torch.randn(WIDTH))
        net.blocks[1].norm.weight._gain = 0.5
        return net

    def script(model):
        model.blocks[2].norm.weight.later = 0.25
        seen = train_and_predict(model)
        assert isinstance(model.blocks[1].norm.weight, Gained)
        with FSDP.summon_full_params(model):
            return seen, model(batch()).detach()

    same_script(script, make)


@distributed
def test_hook_that_a_forward_registers_stays_until_it_is_removed():
    def extra(self, x):
        if self.calls == 1:
            self.hook = self.head.weight.register_hook(lambda grad: grad * torch.arange(WIDTH))
        return 0

    def script(model):
        train(model)
        model.hook.remove()
        train(model)

    same_script(script, lambda: Holding(extra))


@distributed
def test_forward_that_moves_a_module_to_where_it_is():
    def work(model, step):
        backward(model, step), backward(model, step + 5)

    same_script(lambda m: train(m, work), lambda: Holding(lambda self, x: self.stem.to(x.device, x.dtype)(x)))


@distributed
def test_forward_that_zeroes_gradients():
    def work(model, step):
        with model.head.register_forward_pre_hook(lambda head, _: head.zero_grad()):
            backward(model, 0)  # there are none yet
            backward(model, 1)

    same_script(lambda model: train(model, work), modes=ORIG)
    assert_refused(lambda model: work(model, 0), RuntimeError, "zeroed the gradient of `head.weight`", FLAT)


@distributed
def test_attribute_that_is_set_late_or_in_forward():
    def extra(self, x):
        self.head.bias.calls = getattr(self.head.bias, "calls", 0) + 1
        return getattr(self.head.bias, "gain", 0)

    def script(model):
        train(model)
        model.head.bias.gain = 2.0
        return train_and_predict(model), model.head.bias.calls

    same_script(script, lambda: Holding(extra))


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


@distributed
def test_parametrization_that_a_forward_adds_and_removes():
    def extra(self, x):
        nn.utils.parametrize.register_parametrization(self.stem, "weight", Doubling())
        try:
            return self.stem(x)
        finally:
            nn.utils.parametrize.remove_parametrizations(self.stem, "weight", leave_parametrized=False)

    same_script(train_and_predict, lambda: Holding(extra))


@pytest.mark.parametrize("frozen", [False, True])
@distributed
def test_forward_that_freezes_or_unfreezes(frozen):
    def make(flag):
        net = Holding(lambda self, x: setattr(self.head.bias, "requires_grad", flag) or 0)
        net.head.requires_grad_(not frozen)
        return net

    def check(_, model):
        with refused(model, RuntimeError, "froze or unfroze its own parameter"):
            backward(model, 0)

    for_each_setting(check, lambda: make(frozen), transports=["shm"])
    same_script(train_and_predict, lambda: make(not frozen), transports=["shm"])


# Backwards that run modules again


class _Adjoint(torch.autograd.Function):
    """Keeps no graph, and asks in backward for the gradients of the weights that it was given."""

    @staticmethod
    def forward(ctx, module, allow_unused, x, *weights):
        ctx.module, ctx.allow_unused = module, allow_unused
        ctx.save_for_backward(x, *weights)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x, *weights = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            grads = torch.autograd.grad(ctx.module(x), (x, *weights), grad, allow_unused=ctx.allow_unused)
        return None, None, *grads


class Solving(Block):
    def forward(self, x):
        hidden = _Adjoint.apply(self.up, True, x, *self.parameters())
        return x + _Adjoint.apply(self.down, False, hidden.tanh(), *self.down.parameters())


@distributed
def test_adjoint_method():
    same_script(train, lambda: net_of(Solving))


@distributed
def test_adjoint_method_is_told_of_an_unused_weight():
    plain, model = pair(lambda: Holding(lambda self, x: _Adjoint.apply(self.stem, False, x, self.head.bias)))
    for each in plain, model:
        with pytest.raises(RuntimeError, match="not have been used in the graph"):
            backward(each, 0)


@distributed
def test_adjoint_method_around_a_unit():
    def check(_, model):
        with refused(model, RuntimeError, "autograd.grad cannot return the gradients"):
            backward(model, 0)

    def around(self, x):
        return _Adjoint.apply(self.blocks[0], True, x, *self.blocks[0].parameters())

    for_each_setting(check, lambda: Holding(around), transports=["shm"])
