"""Each private torch name in `fsdp_flat._torch` still does what the package needs of it."""

import datetime
import inspect
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from fsdp_flat._base import _torch
from fsdp_flat._patches import backward, norms, transforms
from fsdp_flat.testing import distributed

# A backward in pytest's own process would keep later ranks from using an accelerator.
in_a_rank = distributed(world_size=1, backend=None)


def test_every_name_is_tested():
    defined = re.findall(r"^(?:def )?([a-z]\w*)(?:\(|:| =)", inspect.getsource(_torch), re.MULTILINE)
    tested = re.findall(r"_torch\.(\w+)", inspect.getsource(sys.modules[__name__]))
    assert defined
    assert set(defined) - set(tested) == set()


@distributed
def test_collectives_on_flat_tensors_do_not_warn():
    warnings.simplefilter("error")
    whole, own = torch.empty(2), torch.tensor([dist.get_rank() + 1.0])
    _torch.all_gather(whole, own)
    assert whole.tolist() == [1, 2]
    _torch.reduce_scatter(own, whole)
    assert own.item() == 2 * (dist.get_rank() + 1)


def test_inference_mode_can_be_left_for_a_while():
    with torch.inference_mode():
        with _torch.inference_mode(False):
            assert not torch.ones(1).is_inference()
        assert torch.ones(1).is_inference()


def test_an_alias_shares_memory_and_version_but_is_no_view():
    class Quiet(torch.Tensor):
        __torch_function__ = _torch.no_torch_function

    base = torch.zeros(4)
    alias = _torch.alias_as(Quiet, base[1:])
    assert type(alias) is Quiet and type(alias + 1) is torch.Tensor and not alias._is_view()
    alias.add_(1)
    assert (base.tolist(), base._version) == ([0, 1, 1, 1], 1)


def test_torch_function_can_be_switched_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise LookupError

    tensor = torch.ones(2).as_subclass(Refusing)
    with _torch.without_torch_function():
        assert tensor.sum() == 2
    with pytest.raises(LookupError):
        tensor.sum()


@in_a_rank
def test_which_nodes_a_backward_will_run():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    product, answers = first * second, []
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: answers.append([_torch.will_run(node) for node in nodes]))
    product.backward(inputs=[first], retain_graph=True)
    assert answers == [[True, False]]
    with pytest.raises(RuntimeError):
        torch.autograd.grad(product, [first])


@in_a_rank
def test_the_callback_follows_a_backward_that_succeeds():
    def queue(_):
        events.append(_torch.in_backward())
        _torch.after_backward(lambda: events.append("done"))

    events, leaf = [], torch.ones(1, requires_grad=True)
    output = leaf + 1
    output.register_hook(queue)
    leaf.register_hook(lambda _: events.append("leaf"))
    output.backward()
    assert events == [True, "leaf", "done"]
    leaf.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.backward()
    assert events[3:] == [True, "leaf"]
    assert not _torch.in_backward()


def test_the_innermost_saved_tensor_hooks():
    assert _torch.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(min, max):
        _torch.push_saved_tensor_hooks(abs, repr)
        assert _torch.saved_tensor_hooks() == (abs, repr)
        _torch.pop_saved_tensor_hooks()
        assert _torch.saved_tensor_hooks() == (min, max)


def test_a_function_gives_its_node_to_the_objects_that_it_returns():
    class Adopt(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensors, param):
            ctx.mark_non_differentiable(tensors[0])
            return tuple(tensors)

    frozen, trained = tensors = [torch.ones(1), torch.ones(2)]
    _torch.direct_apply(Adopt)(tensors, torch.ones(1, requires_grad=True))
    assert not frozen.requires_grad
    assert (trained.grad_fn.name(), trained.output_nr) == ("AdoptBackward", 1)


def test_a_running_function_is_told_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            with torch.enable_grad():
                return torch.tensor(_torch.in_function_forward())

    assert Asks.apply(torch.ones(1))
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        assert not mode()(_torch.in_function_forward)()


def test_torch_function_can_be_switched_on_again():
    with _torch.without_torch_function(), _torch.with_torch_function():
        assert type(torch.ones(1).as_subclass(kind := type("Kind", (torch.Tensor,), {})) + 1) is kind


@distributed
def test_collectives_are_counted():
    before = _torch.collectives_launched()
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    assert _torch.collectives_launched() > before


@distributed(world_size=1)
def test_a_class_can_take_the_foreach_path():
    class Seeing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen = []
    _torch.allow_foreach(Seeing)
    torch.nn.utils.get_total_norm([torch.ones(2).as_subclass(Seeing)])
    assert torch._foreach_norm in seen


def test_a_storage_has_an_identity_and_counts_its_tensors():
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    before, view = _torch.storage_users(storage), tensor[2:]
    assert _torch.storage_users(storage) == before + 1
    assert _torch.storage_id(view) == _torch.storage_id(tensor) != _torch.storage_id(tensor.clone())
    del view
    assert _torch.storage_users(storage) == before


@distributed(world_size=1)
def test_a_groups_timeout_and_whether_it_exists():
    timeout = datetime.timedelta(seconds=77)
    group = dist.new_group(timeout=timeout)
    assert _torch.group_timeout(group, torch.device("cpu")) == timeout
    assert _torch.backend_names(group)["cpu"] == "gloo"
    assert _torch.group_exists(group)
    dist.destroy_process_group(group)
    assert not _torch.group_exists(group)


@distributed
def test_a_backend_counts_a_collective_when_it_is_launched():
    before = _torch.launch_count(dist.group.WORLD, torch.device("cpu"))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert _torch.launch_count(dist.group.WORLD, torch.device("cpu")) == before + 1
    work.wait()


@in_a_rank
def test_labels_exist_only_while_profiling():
    assert not isinstance(_torch.profiler_label("gather", "a unit"), torch.profiler.record_function)
    with torch.profiler.profile() as recorded, _torch.profiler_label("gather", "a unit"):
        pass
    assert "fsdp_flat.gather a unit" in [event.name for event in recorded.events()]


def test_nodes_are_numbered_in_the_order_of_their_making():
    leaf = torch.ones(1, requires_grad=True)
    coming = _torch.next_node_number()
    first, second = leaf * 2, leaf * 3
    assert [_torch.node_number(each.grad_fn) for each in (first, second)] == [coming, coming + 1]


def test_a_version_can_be_set_back():
    tensor = torch.zeros(1).add_(1)
    _torch.set_version(tensor, 0)
    assert tensor._version == 0


def test_a_func_transform_is_noticed():
    seen = []
    torch.func.vmap(lambda x: seen.append(_torch.in_func_transform()) or x)(torch.ones(1))
    assert seen == [True]
    assert not _torch.in_func_transform()


def test_a_nested_backward_has_its_own_id_and_running_node():
    def look(_):
        seen.append((_torch.backward_id(), _torch.running_node()))

    def nest(_):
        look(None)
        inner.backward()

    seen, leaf = [], torch.ones(1, requires_grad=True)
    outer, inner = leaf * 2, leaf * 3
    outer.grad_fn.register_prehook(nest)
    inner.grad_fn.register_prehook(look)
    outer.backward()
    ids, nodes = zip(*seen, strict=True)
    assert len(set(ids)) == 2
    assert nodes == (outer.grad_fn, inner.grad_fn)
    assert _torch.running_node() is None


@in_a_rank
@distributed(world_size=1)
def test_patches_name_themselves_if_torch_changes():
    with (
        mock.patch("torch.nn.utils.get_total_norm", lambda: None),
        pytest.raises(RuntimeError, match="`norms`"),
    ):
        norms.install()
    with mock.patch("torch.autograd.grad", lambda: None), pytest.raises(RuntimeError, match="`backward`"):
        backward.install()
    changed = mock.patch("torch.autograd.graph.disable_saved_tensors_hooks", lambda: None)
    with changed, pytest.raises(RuntimeError, match="`transforms`"):
        transforms.install()


def test_dispatch_modes_can_be_switched_off():
    square = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        square @ square
        with _torch.without_dispatch_modes():
            square @ square
    assert counter.get_total_flops() == 16


def test_which_tensors_have_a_storage():
    found = [torch.ones(1), torch.ones(1).to_sparse()]
    torch.func.vmap(lambda x: found.append(x) or x)(torch.ones(1))
    assert list(map(_torch.has_storage, found)) == [True, False, False]


def test_innermost_step_hooks():
    optimizer, order = torch.optim.SGD([torch.zeros(1)]), []
    ours = lambda *_: order.append("before"), lambda *_: order.append("after")
    optimizer.register_step_post_hook(lambda *_: order.append("post"))
    _torch.innermost_step_hooks(optimizer, *ours)
    optimizer.register_step_pre_hook(lambda *_: order.append("pre"))
    _torch.innermost_step_hooks(optimizer, *ours)
    optimizer.step()
    assert order == ["pre", "before", "after", "post"]
