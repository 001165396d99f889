"""Draws a model, its wrapping, options and what a user does, and compares with the plain model."""

import contextlib
import copy

import torch
import torch.distributed as dist
from common import TRANSPORTS, WIDTH, batch
from hypothesis import strategies as st
from replica import average, no_sync
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_flat import BackwardPrefetch, CPUOffload, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP

# The model


class Layer(nn.Module):
    def __init__(self, hidden, extras, frozen, recompute, optional):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.extras = nn.ParameterList(torch.rand(shape) / 8 for shape in extras)
        self.recompute, self.optional = recompute, optional
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def compute(self, x, users):
        if dist.get_rank() in users:
            # Without `tanh`, plain torch gives two scalars one `.grad` memory, and accumulates wrongly.
            x = x * (1 + sum(extra.sum().tanh() for extra in self.extras))
        elif self.optional:
            return x / 2
        return self.down(self.up(x).tanh())

    def forward(self, x, users):
        if self.recompute == "inside":
            return x + checkpoint(self.compute, x=x, users=users, use_reentrant=False)
        return x + self.compute(x, users)


class Model(nn.Module):
    def __init__(self, layers, tie):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
        self.layers = nn.ModuleList(Layer(**layer) for layer in layers)
        self.head = nn.Linear(WIDTH, WIDTH)
        if tie:
            self.layers[-1].down.bias = {"root": self.head.bias, "first": self.layers[0].down.bias}[tie]

    def forward(self, x, route, users):
        x = x * self.gain.to(x.dtype)
        for index in route:
            layer = self.layers[index % len(self.layers)]
            if layer.recompute in ("around", "reentrant") and torch.is_grad_enabled():
                x = checkpoint(layer, x, users, use_reentrant=layer.recompute == "reentrant")
            else:
                x = layer(x, users)
        return self.head(x).tanh()


layers = st.fixed_dictionaries(
    {
        "hidden": st.sampled_from([1, 4, 4, 9]),  # equal units share pooled buffers
        "extras": st.lists(st.sampled_from([(), (0,), (1,), (2, 3)]), max_size=2),
        "frozen": st.sampled_from([[], [], ["up"], [""]]),
        "recompute": st.sampled_from([None, None, "inside", "around", "reentrant"]),
        "optional": st.booleans(),  # the ranks that do not use its extras use none of its weights
    }
)
models = st.fixed_dictionaries(
    {"layers": st.lists(layers, min_size=1, max_size=4), "tie": st.sampled_from([None, "root", "first"])}
)

# Its wrapping

unit_options = st.fixed_dictionaries(
    {
        "sharding_strategy": st.sampled_from(ShardingStrategy),
        "transport": st.sampled_from(TRANSPORTS),
        "backward_prefetch": st.sampled_from([None, *BackwardPrefetch]),
        "forward_prefetch": st.booleans(),
        "limit_all_gathers": st.booleans(),
        "cpu_offload": st.builds(CPUOffload, st.booleans()),
    }
)
#: Under "mixed" every other layer is wrapped by hand, with options of its own.
wrappings = st.sampled_from(["layers", "mixed", "linears", "both", "root"])
UNITS = {"layers": Layer, "linears": nn.Linear, "both": (Layer, nn.Linear), "root": ()}


def wrap(model, wrapping, options, inner_options, orig, device):
    if device.type != "cpu":
        options, inner_options = (
            {**each, "transport": each["transport"] if each["transport"] == "collective" else "auto"}
            | {"device_id": device}
            for each in (options, inner_options)
        )
    if wrapping == "mixed":
        for index in range(0, len(model.layers), 2):
            model.layers[index] = FSDP(model.layers[index], use_orig_params=orig, **inner_options)
        return FSDP(model, use_orig_params=orig, **options)

    def policy(module, recurse, nonwrapped_numel):
        return recurse or isinstance(module, UNITS[wrapping])

    return FSDP(model, auto_wrap_policy=policy, use_orig_params=orig, **options)


# What the user does


class Planned(Exception):
    pass


def fail(*_):
    raise Planned


class User:
    """Each public method is an action. What one returns must be the same for both models."""

    def __init__(self, model, orig, reentrant, device):
        self._model, self._orig, self._reentrant, self._device = model, orig, reentrant, device
        # Without momentum a zero gradient, which flat parameters give, is as good as none.
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5 * orig)
        self._trainable = [param for param in model.layers.parameters() if param.requires_grad]
        self._losses, self._unreduced, self._saved, self._batches = [], False, None, 0

    def _loss(self, call, x=None):
        self._batches += 1
        x = batch(step=self._batches).to(self._device) if x is None else x
        return self._model(x, *call).square().mean()

    def _backward(self, value, **options):
        value.backward(**options)
        self._unreduced = False

    def _finish(self, call):
        """Before the weights change or the gradients are read."""
        self._losses.clear()
        if self._unreduced:
            self.backward(call)
        average(self._model)

    def train(self, call):
        self.backward(call)
        self.step(call)
        self._optimizer.zero_grad()

    def backward(self, call):
        self._backward(self._loss(call))

    def accumulate(self, call):
        with no_sync(self._model):
            self._loss(call).backward()
        self._unreduced = True

    def forward(self, call):
        self._losses.append(self._loss(call))
        return self._losses[-1].detach()

    def backward_oldest(self, call):
        self.forward(call)
        self._backward(self._losses.pop(0))

    def backward_sum(self, call):
        self.forward(call)
        self._backward(sum(self._losses))
        self._losses.clear()

    def backward_retaining(self, call):
        self.forward(call)
        self._backward(self._losses[-1], retain_graph=True)

    def penalise_slope(self, call):
        if not self._reentrant:  # which torch refuses
            x = batch().to(self._device).requires_grad_()
            (slope,) = torch.autograd.grad(self._loss(call, x), x, create_graph=True)
            self._backward(slope.square().sum())
            return slope.detach()

    def evaluate(self, call):
        with torch.inference_mode() if len(call[0]) % 2 else torch.no_grad():
            return self._loss(call)

    def fail_in_forward(self, call):
        with contextlib.suppress(Planned), self._model.layers[0].down.register_forward_hook(fail):
            self._loss((call[0], range(4)))

    def fail_in_backward(self, call):
        def hook(_, __, out):
            if out.requires_grad:
                out.register_hook(fail)

        with contextlib.suppress(Planned), self._model.layers[0].down.register_forward_hook(hook):
            self._loss((call[0], range(4))).backward()
        self._optimizer.zero_grad()

    def zero_grad(self, call):
        self._optimizer.zero_grad(set_to_none=bool(call[1]))

    def step(self, call):
        self._finish(call)
        self._optimizer.step()

    def clip(self, call):
        self._finish(call)
        return nn.utils.clip_grad_norm_(self._model.parameters(), 0.05).float()

    def read_gradients(self, call):
        self._finish(call)
        with FSDP.summon_full_params(self._model, with_grads=True):
            return {
                name: torch.zeros_like(param) if param.grad is None else param.grad.clone()
                for name, param in self._model.named_parameters()
                if param.grad is not None or not self._orig
            }

    def freeze_or_thaw(self, call):
        self._finish(call)
        for index, param in enumerate(self._trainable if self._orig else ()):
            param.requires_grad = index % 3 in call[1]

    def shrink_through_data(self, call):
        self._losses.clear()
        for param in self._model.parameters():
            if call[1]:
                param.data = param.data * 0.9
            else:
                param.data.mul_(0.9)

    def edit_in_summon(self, call):
        self._losses.clear()
        with FSDP.summon_full_params(self._model), torch.no_grad():
            self._model.layers[-1].up.weight.neg_()
            return self._loss(call)

    def save(self, call):
        self._saved = copy.deepcopy(dict(self._model.state_dict()))
        return self._saved

    def load(self, call):
        self._losses.clear()
        self._model.load_state_dict(self._saved or self.save(call))


#: The layers to run, and the ranks that use their extra parameters.
calls = st.tuples(st.lists(st.integers(0, 3), max_size=5), st.sets(st.integers(0, 2)))
actions = st.sampled_from(["train"] * 3 + [name for name in vars(User) if not name.startswith("_")])
cases = st.fixed_dictionaries(
    {
        "model": models,
        "wrapping": wrappings,
        "options": unit_options,
        "inner_options": unit_options,
        "orig": st.booleans(),
        "program": st.lists(st.tuples(actions, calls), min_size=6, max_size=16),
    }
)


def assert_case_matches_plain(device, model, wrapping, options, inner_options, orig, program):
    plain = Model(**model)
    for layer in plain.layers:
        layer.optional &= wrapping not in ("linears", "both")  # all ranks must run the same units
    sharded = wrap(copy.deepcopy(plain), wrapping, options, inner_options, orig, device)
    reentrant = any(layer["recompute"] == "reentrant" for layer in model["layers"])
    users = [User(each, orig, reentrant, device) for each in (sharded, plain.to(device))]
    last = [0, 1, 2, 3], {0}
    for action, call in [*program, ("train", last), ("save", last)]:
        got, want = (getattr(user, action)(call) for user in users)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_device=False)
