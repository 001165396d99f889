"""Odd parameters, torch's trickier layers, and methods other than forward."""

import pytest
import torch
import torch.distributed as dist
from common import WIDTH, Block, MixedNet, Net, TiedNet, batch, predict
from replica import (
    FLAT,
    ORIG,
    average,
    backward,
    for_each_setting,
    same_script,
    same_training,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed
from fsdp_flat.wrap import ModuleWrapPolicy

# Layers


class Around(Block):
    """A unit that is `function(layer, x)`."""

    def __init__(self, layer, function=lambda layer, x: layer(x)):
        nn.Module.__init__(self)
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x).tanh()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def packed(layer, x):
    return layer(rnn.pack_sequence([x[:3], x[3:]]))[0].data


def tokens(x):
    return (x.abs() * 100).long() % 11


def channels_last():
    return nn.Conv2d(5, 5, 3, padding=1).to(memory_format=torch.channels_last)


def strided():
    layer = linear()
    layer.weight = nn.Parameter(torch.randn(2 * WIDTH, WIDTH)[::2].T)
    return layer


def parameters(*shapes, dtype=None):
    listed = nn.ParameterList(torch.rand(shape, dtype=dtype) for shape in shapes)
    return Around(listed, lambda params, x: x * sum(param.sum() for param in params).abs())


def stale_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(linear())


LAYERS = {
    "lstm": lambda: Around(nn.LSTM(WIDTH, WIDTH, 2), lambda layer, x: layer(x)[0]),
    "packed_gru": lambda: Around(nn.GRU(WIDTH, WIDTH), packed),
    "cell": lambda: Around(nn.LSTMCell(WIDTH, WIDTH), lambda cell, x: cell(x, cell(x))[0]),
    "attention": lambda: Around(nn.MultiheadAttention(WIDTH, 1), lambda layer, x: layer(x, x, x)[0]),
    "weight_norm": lambda: Around(parametrizations.weight_norm(linear())),
    "weight_norm_hook": lambda: Around(stale_weight_norm()),
    "spectral_norm": lambda: Around(parametrizations.spectral_norm(linear())),
    "spectral_norm_hook": lambda: Around(nn.utils.spectral_norm(linear())),
    "orthogonal": lambda: Around(parametrizations.orthogonal(linear())),
    "pruned": lambda: Around(prune.l1_unstructured(linear(), "weight", 0.5)),
    "batch_norm_and_dropout": lambda: Around(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())),
    "sparse_embedding": lambda: Around(
        nn.Embedding(11, WIDTH, sparse=True), lambda e, x: x + e(tokens(x[:, 0]))
    ),
    "embedding_bag": lambda: Around(nn.EmbeddingBag(11, WIDTH, padding_idx=0), lambda e, x: x + e(tokens(x))),
    "channels_last": lambda: Around(
        channels_last(), lambda conv, x: conv(x[None, :, :, None]).reshape(x.shape)
    ),
    "strided": lambda: Around(strided()),
    "scalars": lambda: parameters((), (), ()),
    "one_element": lambda: parameters((1,)),
    "some_empty": lambda: parameters((0,), (2,), (3, 0)),
    "only_empty": lambda: Around(nn.ParameterList([torch.empty(0, 2)]), lambda p, x: x + p[0].sum()),
    "complex": lambda: parameters((3,), dtype=torch.complex64),
    "no_parameters": lambda: Around(nn.Identity()),
}


@pytest.mark.parametrize("layer", LAYERS)
@distributed(world_size=3)
def test_layer(layer):
    def make():
        return nn.Sequential(linear(), LAYERS[layer](), LAYERS[layer]())

    def script(model):
        before = predict(model)
        train(model, steps=2)
        repr(model.to("cpu"))
        return before, predict(model.eval()), dict(model.state_dict())

    same_script(script, make)


@pytest.mark.parametrize("make", [TiedNet, MixedNet])
@distributed(world_size=3)
def test_tied_and_mixed_parameters(make):
    same_training(make=make)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@distributed
def test_transformer_encoder_takes_its_fast_path_in_evaluation():
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 6, 0.0, batch_first=True), 2)

    def script(model):
        x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
        train(model, lambda model, step: model(x, src_key_padding_mask=padding)[..., 0].mean().backward(), 2)
        with torch.no_grad():
            return model.eval()(x, src_key_padding_mask=padding)[~padding], model(x)

    same_script(script, make, auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer]))
    same_script(script, make, auto_wrap_policy=None)


# Methods


class Talker(Net):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(WIDTH))

    def encode(self, x):
        return self.blocks[0](self.stem(x))

    def from_record(self, record):
        return self(record())

    @torch.no_grad()
    def sample(self, count):
        return self((self.start + torch.randn(count, WIDTH)).tanh())

    @torch.inference_mode()
    def first_token(self):
        return self.head(self.start.clone())

    def inner_layer(self):
        return self.blocks[1].up(self.blocks[0](torch.ones(WIDTH)))

    def penalty(self):
        return self.head.weight.norm() + self.blocks[2].up.weight.abs().max()

    def stream(self, x):
        for _ in range(3):
            with torch.no_grad():
                token = self(x + self.start)
            yield token

    def describe(self):
        return self.head.weight.dtype, self.head.weight.ndim, self.head.out_features, self.start.requires_grad

    def shrink(self):
        for param in self.parameters():
            param.data.mul_(0.5)
            with torch.no_grad():
                param.clamp_(-0.1, 0.1)

    def update(self, optimizer):
        optimizer.step()

    def fail(self):
        self.penalty()
        raise LookupError


@distributed
def test_methods_that_compute():
    def work(model, step):
        outs = [
            model.encode(batch(step=step)),
            model.from_record(batch),
            model.inner_layer(),
            model.penalty(),
        ]
        sum(out.square().mean() for out in outs).div(10).backward()
        with pytest.raises(LookupError):
            model.fail()
        return outs, model.sample(2), model.first_token()

    same_training(work, Talker)


@distributed
def test_generator_method_sees_the_weights_of_the_moment():
    def script(model):
        stream = model.stream(batch())
        return train(model, lambda model, step: (backward(model, step), next(stream))[1])

    same_script(script, Talker)


@distributed
def test_methods_that_act_on_shards_need_no_other_rank():
    def script(model):
        optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.1, eps=1e-3)
        if dist.get_rank() == 0:
            assert model.describe() == (torch.float32, 2, 3, True)
        model.shrink()
        model.penalty().add(model(batch() + 1).mean()).backward()
        average(model)
        model.update(optimizer)

    same_script(script, Talker, modes=ORIG)
    for_each_setting(lambda _, model: dist.get_rank() or model.describe(), Talker, FLAT)


@distributed
def test_forward_inside_summon_needs_no_other_rank():
    def script(model):
        train(model, steps=1)
        with FSDP.summon_full_params(model):
            x = batch().requires_grad_()
            seen = [(model(x).detach(), model.sample(1)) for _ in range(3 * dist.get_rank())]
        train(model, steps=1)
        return seen

    same_script(script, Talker)
