"""Where parameters lie in a flat parameter, and which part each rank holds."""

import math

import torch
import torch.distributed as dist
from common import MixedNet, TiedNet, seeded, shard
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_flat._base.layout import Layout, cut_for
from fsdp_flat._runtime.unit import handles_of, units_in
from fsdp_flat.testing import distributed, run

layouts = st.builds(
    Layout.of,
    st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=6),
    st.integers(1, 9),
    st.sampled_from([1, 2, 4, 8, 16]),
)
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@quick
@given(layouts)
def test_parameters_are_aligned_apart_and_padded_little(layout):
    ends = [offset + numel for offset, numel in zip(layout.offsets, layout.numels, strict=True)]
    assert all(offset % layout.alignment == 0 for offset in (*layout.offsets, layout.shard_numel))
    assert all(end <= offset for end, offset in zip(ends, (*layout.offsets[1:], layout.numel), strict=True))
    assert layout.padding <= (len(layout.shapes) + layout.world_size) * layout.alignment


@quick
@given(layouts)
def test_the_ranks_pieces_make_up_each_parameter(layout):
    flat = torch.arange(layout.numel)
    wholes = cut_for(layout, 0).whole.views(flat)
    assert [whole.shape for whole in wholes] == list(layout.shapes)
    spans = [layout.shard(rank) for rank in range(layout.world_size)]
    views = [span.views(own) for span, own in zip(spans, flat.view(layout.world_size, -1), strict=True)]
    for index, whole in enumerate(wholes):
        pieces = [each[index] for each in views]
        assert torch.equal(torch.cat([piece.flatten() for piece in pieces]), whole.flatten())
        assert all(layout.param_at(int(position)) == index for position in whole.flatten())
        for span, piece in zip(spans, pieces, strict=True):
            assert torch.equal(span.pieces[index].of(whole), piece)
            if piece.numel() == math.prod(whole.shape):
                assert piece.shape == whole.shape
            else:
                assert piece.ndim == max(whole.ndim, 1)


@quick
@given(layouts, st.data())
def test_pieces_and_gaps_tile_each_span(layout, data):
    cut = cut_for(layout, data.draw(st.integers(0, layout.world_size - 1)))
    assert cut.before.numel + cut.own.numel + cut.after.numel == cut.whole.numel
    for span in cut.whole, cut.before, cut.own, cut.after:
        covered = torch.zeros(span.numel)
        for part in *span.views(covered), *(covered[begin:end] for begin, end in span.gaps):
            part += 1
        assert covered.eq(1).all()


def test_an_example():
    layout = Layout.of([(2, 3), (), (5, 4), (0, 2), (3,)], world_size=3, itemsize=4)
    lines = [f"offsets {layout.offsets}, {layout.shard_numel} in a shard"]
    for rank in range(3):
        span = layout.shard(rank)
        lines.append(f"rank {rank}: {[piece.shape for piece in span.pieces]}, padding at {list(span.gaps)}")
    assert_expected_inline(
        "\n".join(lines),
        """\
offsets (0, 8, 12, 32, 32), 12 in a shard
rank 0: [(2, 3), (), (0, 4), (0, 2), (0,)], padding at [(6, 8), (9, 12)]
rank 1: [(0, 3), (0,), (1, 12), (0, 2), (0,)], padding at []
rank 2: [(0, 3), (0,), (1, 8), (0, 2), (3,)], padding at [(11, 12)]""",
    )


def test_the_flat_parameters_of_models_with_ties_and_mixed_kinds():
    def describe(make):
        return "\n".join(
            f"{handle.dtype}{'' if handle.params[0].requires_grad else ', frozen'}: {' '.join(handle.names)}"
            for handle in handles_of(units_in(shard(make())))
        )

    [(tied, mixed)] = run(lambda: (describe(TiedNet), describe(MixedNet)), 1)
    assert_expected_inline(
        tied,
        """\
torch.float32: stem.weight head.weight head.bias
torch.float32: stem.bias
torch.float32: blocks.0.norm.weight blocks.0.norm.bias blocks.0.up.bias blocks.0.down.weight
torch.float32: blocks.0.up.weight
torch.float32: blocks.1.norm.weight blocks.1.norm.bias blocks.1.up.bias blocks.1.down.weight blocks.1.down.bias
torch.float32: blocks.2.norm.weight blocks.2.norm.bias blocks.2.up.weight blocks.2.up.bias blocks.2.down.weight""",
    )
    assert_expected_inline(
        mixed,
        """\
torch.float32: gain nothing stem.weight head.weight head.bias
torch.float64: shift
torch.int64, frozen: order
torch.float32, frozen: stem.bias
torch.float32: blocks.0.norm.weight blocks.0.norm.bias blocks.0.down.weight blocks.0.down.bias
torch.float32, frozen: blocks.0.up.weight blocks.0.up.bias
torch.float32, frozen: blocks.1.norm.weight blocks.1.norm.bias blocks.1.up.weight blocks.1.up.bias blocks.1.down.weight blocks.1.down.bias
torch.float32: blocks.2.norm.weight blocks.2.norm.bias blocks.2.up.weight blocks.2.up.bias blocks.2.down.weight blocks.2.down.bias""",
    )


@distributed(world_size=3)
def test_original_parameters_keep_their_identity_and_lie_in_one_shard():
    net = seeded(MixedNet)
    originals = [(name, id(param)) for name, param in net.named_parameters()]
    total = torch.tensor(sum(param.numel() for param in net.parameters()))
    model = shard(net, use_orig_params=True)
    assert [(name, id(param)) for name, param in model.named_parameters()] == originals
    held = torch.tensor(sum(param.numel() for param in model.parameters()))
    dist.all_reduce(held)
    assert held == total
    for handle in handles_of(units_in(model)):
        for param in filter(torch.numel, handle.params):
            assert param.data_ptr() % 16 == 0
            assert 0 <= param.data_ptr() - handle.flat_param.data_ptr() < handle.flat_param.nbytes
