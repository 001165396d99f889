"""Decides when handles are unsharded, resharded, prefetched and reduced.

There is one runtime in a process, as there is one autograd engine: units call each other across
models, and one backward may run through several.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._base import _torch
from .._comm import regroup_all
from .._params import stand_in
from .._storage.flat_param import FlatParamHandle
from .block_capture import BlockCapture
from .capture import Capture, plain_weights
from .passes import Backward, Frame, Pass
from .schedule import stays_for_backward
from .tape import Call, Tape, Use
from .turns import TURNS
from .unit import Unit
from .updates import check_usable


class Runtime:
    def __init__(self) -> None:
        self._forward: Pass | None = None
        self._backward: Backward | None = None
        # What the last forward left gathered only because its backward was likely to come next.
        self._lingering: list[weakref.ref[FlatParamHandle]] = []
        # Passes that an exception has ended, and whose waits are still owed.
        self._abandoned: dict[Pass, None] = {}
        # On an accelerator, a failed backward may be abandoned from autograd's own thread.
        self._abandoning = threading.RLock()

    @property
    def depth(self) -> int:
        """How many units' forwards are running."""
        running = self._backward if _torch.in_backward() else self._forward
        return len(running.frames) if running and running.is_running() else 0

    @property
    def computing(self) -> bool:
        """Whether this thread runs a forward, or recomputes one."""
        if _torch.in_backward():
            backward = self._backward
            return torch.is_grad_enabled() or (self.depth > 0 and backward.thread is TURNS.caller())  # type: ignore[union-attr]
        forward = self._forward
        return forward is not None and forward.thread is threading.current_thread() and forward.is_running()

    @property
    def lent(self) -> dict[Any, tuple[list[torch.Tensor], int]]:
        """Where the running forward keeps the weights of units that it reached without a call."""
        return self._forward.lent if self._forward and self.computing and not _torch.in_backward() else {}

    # After an exception

    def unwind(self) -> None:
        """Abandon any pass that an exception has ended. It waits for nothing, which could hide that."""
        with self._abandoning, _torch.without_torch_function():
            forward, backward = self._forward, self._backward
            if backward is not None and not backward.is_running():
                backward.abandon({h for frame in forward.frames for h in frame.handles} if forward else ())
                self._abandoned[backward], self._backward = None, None
            if forward is not None and not forward.is_running():
                while (top := _torch.saved_tensor_hooks()) and _is_captures(top[0]):
                    _torch.pop_saved_tensor_hooks()
                forward.abandon(())
                self._abandoned[forward], self._forward = None, None

    def settle(self) -> None:
        """Finish whatever an exception has left. Every call begins with this, once it has its turn."""
        self.unwind()
        if self._forward is None and self._backward is None:
            regroup_all()
            for abandoned in self._abandoned:
                abandoned.wait_for_device()
            self._abandoned = {}

    # Forward

    def enter(
        self, unit: Unit, inputs: Any, is_running: Callable[[], bool], full_precision: bool | None
    ) -> Frame:
        """Gather and bind the unit's weights. The caller must `exit` the frame.

        Ctrl-C can skip that. So a caller passes `is_running`, such as a held lock's `locked`, and
        calls `unwind` after any exception.
        """
        if _torch.in_backward():
            backward = self.running_backward()
            backward.catch_up()
            running: Pass = backward
        elif self._forward and self._forward.is_running() and self._forward.thread is TURNS.caller():
            running = self._forward
        else:
            running = self._begin_forward(unit, is_running)
        frame = Frame(unit, running, inputs)
        running.frames.append(frame)
        try:
            self._bind(frame, unit.full_precision if full_precision is None else full_precision)
        except BaseException:
            self.exit(frame, failed=True)
            raise
        return frame

    def exit(self, frame: Frame, failed: bool = False, output: Any = None) -> None:
        running, capture = frame.running, frame.capture
        if frame.hooked:
            _torch.pop_saved_tensor_hooks()
        frame.show_summoned()
        error = None
        for handle in frame.handles:
            error = handle.unbind() or error
            handle.holders -= 1
        running.frames.remove(frame)
        if running.lent and not running.frames:
            error = running.check_lent() or error
        if capture is not None:
            call = capture.call
            capture.tape.end(call)
            if call.uses and not call.needs_weights:
                # The inputs count too, so that a rank whose forward returned early decides as the others.
                call.needs_weights = capture.saved or any(
                    getattr(leaf, "requires_grad", False) for leaf in tree_leaves(frame.inputs)
                )
            if call.needs_weights:
                capture.watch_output(output)
        if not running.frames:
            running.tape = None
        if running is self._forward:  # a recomputed unit stays gathered: its backward comes next
            self._leave_forward(frame, failed or error is not None)
        if error is not None and not failed:
            raise error

    def _begin_forward(self, unit: Unit, is_running: Callable[[], bool]) -> Pass:
        trains = torch.is_grad_enabled()
        forward = Pass("a forward" if trains else "a forward without gradients", trains)
        forward.is_running = is_running
        try:
            TURNS.take(f"the forward of {unit.label}", _while_running(forward))
            TURNS.behind_autograd = None if unit.topology.device.type == "cpu" else forward.thread
            self.settle()
            check_usable(unit.family, "A forward")
            stand_in.resume()  # after a step that failed, or for the closure of one
            forward.audited = unit.begin_forward()
            for reference in self._lingering:
                if handle := reference():
                    handle.reshard()
        except BaseException:
            forward.is_running = _over
            raise
        self._lingering, self._forward = [], forward
        return forward

    def _bind(self, frame: Frame, full_precision: bool) -> None:
        unit, running = frame.unit, frame.running
        handles, summoned = [], []
        for handle in unit.handles:
            if not handle.bound:  # or else it belongs to an enclosing call, to backward or to a summon
                handles.append(handle)
            if handle.summoned:
                summoned.append(handle)
        if not running.opened.issuperset(handles) or (running.depth == 1 and running is self._forward):
            running.open(unit.family, unit.label)
        for handle in handles:
            running.hold(handle)
            handle.gradient.calls += running.trains
            frame.handles.append(handle)
            dtype = handle.compute_dtype(full_precision)
            changed = "" if dtype is handle.wrapped_dtype else f" in {dtype}"
            handle.transport.channel.note(f"ran {unit.label}{changed}")
            running.unshard(handle, dtype)
        if handles and unit.lookahead:
            self._prefetch(running, unit)
        lowered = not (full_precision or summoned)
        if lowered:
            unit.buffers.lower()
        else:
            unit.buffers.restore()
        if torch.is_grad_enabled():
            for handle in summoned:
                _refuse_backward(handle, frame)
            for handle in handles:
                handle.gradient.full_precision = full_precision
                handle.await_backward()
            running.tape = running.tape or Tape(running.opened, unit.family)
            frame.capture = self._capture(running.tape, unit, handles, lowered, full_precision)
            weights = frame.capture.weights()
            _torch.push_saved_tensor_hooks(*frame.capture.hooks())
            frame.hooked = True
        elif torch.is_inference_mode_enabled():
            weights = [plain_weights(handle.views()) for handle in handles]
        else:
            # The forward may turn gradients on. Then they arrive on a tape of its own, and what it
            # saves keeps the gathered copy alive.
            with torch.enable_grad():
                weights = self._capture(
                    Tape(running.opened, []), unit, handles, lowered, full_precision
                ).weights()
        for handle, each in zip(handles, weights, strict=True):
            handle.bind(each)
            handle.audit.open(each if handle is running.audited else ())

    def _capture(
        self, tape: Tape, unit: Unit, handles: list[FlatParamHandle], lowered: bool, full_precision: bool
    ) -> Capture:
        uses = []
        for handle in handles:
            trainable = handle.trainable()
            if trainable != handle.wrapped_trainable:
                handle.transport.channel.note(_frozen(handle, trainable))
            uses.append(
                Use(handle, handle.compute_dtype(full_precision), trainable, handle.changes.versions())
            )
        kind = BlockCapture if unit.topology.tp_groups else Capture
        return kind(self, tape, tape.begin(Call(unit, uses, lowered)))

    def _prefetch(self, running: Pass, unit: Unit) -> None:
        """Gather the units that followed this one last time, and drop wrong guesses."""
        recomputing = running is not self._forward
        if running.last_unit is not None:
            running.last_unit.learn_successor(recomputing, unit)
        running.last_unit = coming = unit
        wanted: dict[FlatParamHandle, torch.dtype] = {}
        for _ in range(unit.lookahead):
            if (found := coming.successor(recomputing)) is None:
                break
            coming = found
            for handle in coming.handles:
                if handle in running.opened and not handle.bound:
                    wanted[handle] = handle.compute_dtype(coming.full_precision)
        for handle in running.ahead:
            if handle not in wanted and not handle.holders:
                handle.reshard()
        running.ahead = [handle for handle in wanted if handle.gather is None or handle in running.ahead]
        for handle in running.ahead:
            running.unshard(handle, wanted[handle])

    def _leave_forward(self, frame: Frame, failed: bool) -> None:
        running, resharding = frame.running, frame.unit.options.reshards_after_forward
        backward_follows = frame.capture is not None and frame.capture.call.needs_weights and not failed
        if backward_follows and stays_for_backward(frame.unit.options, outermost=not running.frames):
            running.for_backward.update(frame.handles)
            if resharding:
                self._lingering = [weakref.ref(handle) for handle in frame.handles]
        elif resharding and not failed:
            for handle in frame.handles:
                handle.reshard()
        if running.frames:
            return
        if running.last_unit is not None:
            running.last_unit.learn_successor(False, None)
        try:
            if not failed:
                running.release()
                running.close(may_defer=frame.capture is not None)
                self._forward = None
        finally:
            running.is_running = _over
            self.unwind()

    # Backward

    def wake(self, tape: Tape, call: Call) -> None:
        if _torch.in_backward():  # a saved tensor can also be read from outside, to inspect a graph
            with _torch.without_torch_function():
                self.running_backward().wake(tape, call)

    def deliver(self, tape: Tape, call: Call, grads: list[tuple[FlatParamHandle, Any]]) -> None:
        with _torch.without_torch_function():
            self.running_backward().deliver(tape, call, grads)

    def running_backward(self) -> Backward:
        backward = self._backward
        if backward is None or backward.thread is not TURNS.caller() or not backward.is_running():
            backward = Backward()
            _torch.after_backward(self._final_callback(backward))
            TURNS.take("a backward", _while_running(backward))
            self.settle()
            self._backward = backward
        return backward

    def _final_callback(self, backward: Backward) -> Callable[[], None]:
        """Autograd drops the callback unrun when backward fails, which is the only sign we get."""
        callback = functools.partial(self._finish_backward, backward)  # no traceback holds a partial
        # Twice, as Ctrl-C may cut one short, and `zero_grad` needs the parameters back in their modules.
        kept, thread = [weakref.ref(callback, lambda _: self.unwind()) for _ in range(2)], backward.thread
        # On an accelerator, autograd's thread may still hold it when the caller has got the exception.
        backward.is_running = lambda: (
            kept[0]() is not None and (_torch.in_backward() or threading.current_thread() is not thread)
        )
        return callback

    def _finish_backward(self, backward: Backward) -> None:
        if self._backward is not backward:
            raise RuntimeError(
                "A backward went on after it had failed, or after another thread had used the model, so its "
                "gradients are incomplete. Run a forward and its backward on one thread."
            )
        with _torch.without_torch_function():
            hooks = backward.finish()
        self._backward, backward.is_running = None, _over
        for hook in hooks:
            hook()


def _over() -> bool:
    return False


def _while_running(running: Pass) -> Callable[[], bool]:
    """A test for the pass's turn, which outlasts the pass and must not keep its model alive."""
    reference = weakref.ref(running)
    return lambda: (found := reference()) is not None and found.is_running()


def _is_captures(hook: Callable[..., Any]) -> bool:
    return isinstance(getattr(hook, "__self__", None), Capture)


def _frozen(handle: FlatParamHandle, trainable: tuple[bool, ...]) -> str:
    """The words by which ranks compare what they train."""
    if len(set(trainable)) == 1:
        return f"had {'unfrozen' if trainable[0] else 'frozen'} {handle.label}"
    names = [f"`{name}`" for name, trains in zip(handle.names, trainable, strict=True) if not trains]
    return f"had frozen {', '.join(names)}"


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> Any:
        return tuple(param.detach() for param in params)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise RuntimeError(
            "A forward that ran inside summon_full_params cannot train the parameters, as its gradients "
            "would not be averaged over the ranks. Run the forward outside summon_full_params."
        )


def _refuse_backward(handle: FlatParamHandle, frame: Frame) -> None:
    """Bind the summoned weights anew for one forward."""
    bindings = handle.bindings()
    assert bindings is not None
    current: list[Any] = bindings.current()
    frame.summoned.append((bindings, current))
    guarded = _NoBackward.apply(*current)
    bindings.show([new if old.requires_grad else old for old, new in zip(current, guarded, strict=True)])


RUNTIME = Runtime()
