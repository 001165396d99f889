"""A forward that reaches weights by another way than its own modules' attributes is right, or refused."""

import pytest
import torch
import torch.distributed as dist
from common import WIDTH, Block, Net, batch, loss, net_of, whole_grads
from holding import Holding, train_and_predict
from replica import FLAT, ORIG, assert_refused, backward, for_each_setting, same_script, train
from torch.utils.checkpoint import checkpoint

from fsdp_flat import MixedPrecision, ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed


def _mix(x, own, inner):
    return x @ own + (x @ inner.T)[:, :WIDTH]


EXTRAS = {
    "tuple": lambda self, x: _mix(x, *self.pair),
    "closure": lambda self, x: _mix(x, *self.closure()),
    "nested": lambda self, x: _mix(x, **vars(self.nested["weights"][0])),
    "attribute": lambda self, x: x * self.blocks[0].norm.weight + self.blocks[2].down.bias,
    "attribute_used_late": lambda self, x: self.blocks[0].up.weight.norm() if self.calls > 4 else 0,
    "values": lambda self, x: self.pair[0].data.mean() + self.pair[1].detach().std(),
    "shapes": lambda self, x: len(self.pair[0]) / self.pair[1].numel() * self.closure()[1].shape[-1],
    "checkpoint": lambda self, x: checkpoint(lambda h: _mix(h, *self.pair).tanh(), x, use_reentrant=False),
    "reentrant_checkpoint": lambda self, x: checkpoint(
        lambda h: _mix(h, *self.pair).tanh(), self.stem(x), use_reentrant=True
    ),
}


@pytest.mark.parametrize("name", EXTRAS)
@distributed
def test_references_give_whole_weights(name):
    same_script(train_and_predict, lambda: Holding(EXTRAS[name]))


@distributed
def test_references_have_averaged_gradients_without_sharding():
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "transports": ["auto"]}
    same_script(train_and_predict, lambda: Holding(EXTRAS["tuple"]), **options)


@pytest.mark.parametrize("first_call", [1, 6])
@distributed
def test_statistic_over_all_parameters(first_call):
    def make():
        return Holding(lambda self, x: self.calls >= first_call and sum(p.norm() for p in self.parameters()))

    same_script(train_and_predict, make)


@distributed
def test_parameters_picked_by_name():
    def extra(self, x):
        return sum(p.abs().mean() for name, p in self.named_parameters() if name.endswith("up.weight"))

    same_script(train_and_predict, lambda: Holding(extra))


@distributed
def test_flat_parameter_in_a_forward():
    def misuse(model):
        flat = model.blocks[0]._flat_param
        with model.stem.register_forward_pre_hook(lambda _, args: args[0] * flat.norm()):
            loss(model)

    assert_refused(misuse, ShardedError, r"flat parameter of `blocks.0`.*use_orig_params=True", FLAT)


@distributed
def test_parameters_as_keys():
    def make():
        net = Holding(lambda self, x: self.factors[self.stem.weight] * self.factors[self.blocks[1].up.weight])
        net.factors = dict(zip(net.pair, (2.0, 3.0), strict=True))
        return net

    same_script(train_and_predict, make)


@distributed
def test_any_piece_serves_for_its_type():
    def extra(self, x):
        param = next(self.blocks[dist.get_rank()].parameters())  # a gather would put the ranks out of step
        cast = x.double().to(param) + x.double().type_as(param) + x.type(param.type())
        return cast.to(torch.result_type(x, param)) + param.new(WIDTH).zero_()

    same_script(train_and_predict, lambda: Holding(extra), transports=["shm"])


@distributed
def test_method_that_updates_flat_parameters():
    class Clamping(Net):
        @torch.no_grad()
        def clamp(self):
            for param in self.parameters():
                param.copy_(param.clamp(-0.2, 0.2))

    same_script(lambda model: (train(model), model.clamp()), Clamping, modes=FLAT, transports=["shm"])


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


class _CastingScale(_Scale):
    forward = staticmethod(torch.amp.custom_fwd(_Scale.forward, device_type="cpu", cast_inputs=torch.float32))


class _ScaleWithoutContext(_Scale):
    forward = staticmethod(lambda x, weight: x * weight)
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))


class _RebindingScale(_Scale):
    @staticmethod
    def forward(ctx, *args):
        args = list(args)
        ctx.save_for_backward(*args)
        return args.pop() * args[0]


@pytest.mark.parametrize("function", [_Scale, _CastingScale, _ScaleWithoutContext, _RebindingScale])
@distributed
def test_sharded_parameter_as_an_argument_of_a_function(function):
    def inside(self, x):
        return function.apply(x, self.blocks[0].norm.weight) + function.apply(x, self.blocks[2].down.bias)

    def after_the_forward(model, step):
        hidden = model.blocks[1](batch(step=step))
        function.apply(hidden, model.blocks[1].norm.weight).square().mean().backward()

    same_script(train_and_predict, lambda: Holding(inside))
    same_script(lambda model: train(model, after_the_forward))
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "transports": ["auto"]}
    same_script(train_and_predict, lambda: Holding(inside), **options)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(0.5),
        lambda weight: setattr(weight, "data", weight.data * 0.5),
        lambda weight: torch.no_grad()(weight.zero_)(),
    ],
    ids=["through_data", "data_assigned", "in_place"],
)
@distributed
def test_forward_that_writes_through_a_reference(write):
    def misuse(model, weight):
        with model.stem.register_forward_pre_hook(lambda *_: (write(weight), None)[1]):
            backward(model, 0)

    for find in lambda model: model.head.weight, lambda model: model.blocks[1].up.weight:
        assert_refused(
            lambda m, find=find: misuse(m, find(m)), RuntimeError, "its own parameter.*between steps"
        )


# Views that a forward keeps


class Caching(Block):
    cached = None

    def forward(self, x):
        if self.cached is None:
            self.cached = self.down.weight.T[2:9], self.norm.weight.detach()
        return super().forward(x) + x @ self.cached[0] * self.cached[1]


class HandingOn(Block):
    last = None

    def forward(self, x):
        last, self.last = self.last, self.down.bias.data
        return super().forward(x) + (0 if last is None else last)


@pytest.mark.parametrize("kind", [Caching, HandingOn])
@distributed
def test_kept_view_shows_the_weights_of_the_moment(kind):
    same_script(lambda model: train(model, steps=5), lambda: net_of(kind))


@distributed
def test_view_that_is_kept_elsewhere_and_read_before_its_unit_runs():
    def make():
        kept = []
        net = Holding(lambda self, x: kept[0] if kept else 0)
        net.blocks[2].down.register_forward_hook(lambda layer, *_: kept.append(layer.weight.detach()[:, 0]))
        return net

    same_script(lambda model: train(model, steps=5), make)


@distributed
def test_view_from_before_wrapping():
    def make():
        net = Holding(lambda self, x: x @ self.turned + self.row)
        net.turned = net.stem.weight.T
        net.register_buffer("row", net.blocks[1].up.weight.data[3], persistent=False)
        return net

    same_script(train_and_predict, make)


# Writes between a forward and its backward


@pytest.mark.parametrize("retained", [False, True])
@distributed
def test_data_written_between_forward_and_backward(retained):
    def misuse(model):
        value = loss(model)
        if retained:
            value.backward(retain_graph=True)
        for param in model.parameters():
            param.data.mul_(2)
        try:
            value.backward()
        finally:
            for param in model.parameters():
                param.data.div_(2)

    def harmless(model, step):
        value = loss(model, step=step)
        model.head.bias.data.mul_(0.5)  # which backward does not read
        value.backward()

    assert_refused(misuse, RuntimeError, "changed between the forward and its backward|raised an exception")
    same_script(lambda model: train(model, harmless), modes=ORIG)


@distributed
def test_evaluation_on_other_weights_between_forward_and_backward():
    def scale(model, factor):
        for param in model.parameters():
            param.data.mul_(factor)

    def check(_, model):
        backward(model, 0)
        want = whole_grads(model)
        model.zero_grad()
        value = loss(model)
        scale(model, 2)
        with torch.no_grad():
            model(batch())
        scale(model, 0.5)
        value.backward()
        torch.testing.assert_close(whole_grads(model), want, rtol=0, atol=0)

    for_each_setting(check, mixed_precision=MixedPrecision(torch.bfloat16))
