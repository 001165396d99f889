"""Decides when handles are unsharded, resharded, prefetched and reduced.

There is one runtime in a process, as there is one autograd engine: units call each other across
models, and one backward may run through several.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._base import _torch
from .._comm import recover
from .._storage.flat_param import FlatParamHandle
from ..errors import RankError
from .block_capture import BlockCapture
from .capture import Capture, plain_weights
from .passes import Backward, Pass
from .tape import Call, Tape, Use
from .unit import Unit


class Frame:
    """A unit's forward while it runs."""

    def __init__(self, unit: Unit, running: Pass, inputs: Any) -> None:
        self.unit, self.running, self.inputs = unit, running, inputs
        self.handles: list[FlatParamHandle] = []
        self.capture: Capture | None = None
        self.hooked = False
        self.summoned: list[tuple[Any, Any]] = []


class Runtime:
    def __init__(self) -> None:
        self._forward: Pass | None = None
        self._backward: Backward | None = None
        self._callback: weakref.ref[Callable[[], None]] | None = None
        # What the running forward leaves gathered for its backward.
        self._for_backward: list[FlatParamHandle] = []
        # What the last forward left gathered only because its backward was likely to come next.
        self._lingering: list[weakref.ref[FlatParamHandle]] = []
        # Waits that an exception left undone. Doing them at once could hide it behind a hang.
        self._owed: list[Callable[[], object]] = []
        # On an accelerator, a failed backward may be abandoned from autograd's own thread.
        self._abandoning = threading.RLock()

    def settle(self) -> None:
        """Finish whatever an exception has left. Every operation of ours begins with this."""
        with self._abandoning:
            if self._backward is not None and not _torch.in_backward():
                self._abandon_backward(self._backward)
        while self._owed:
            with contextlib.suppress(RankError):  # the channel reports it again if it still matters
                self._owed.pop(0)()
        if not self.depth:
            recover()

    @property
    def depth(self) -> int:
        """How many units' forwards are running."""
        running = self._backward if _torch.in_backward() else self._forward
        return running.depth if running else 0

    @property
    def forward_thread(self) -> int | None:
        return self._forward.thread if self._forward else None

    # Forward

    def enter(self, unit: Unit, inputs: Any) -> Frame:
        """Gather and bind the unit's weights. The caller must `exit` the frame."""
        if _torch.in_backward():
            backward = self._running_backward()
            backward.catch_up()
            running: Pass = backward
        elif self._forward is not None:
            running = self._forward
            if running.thread != threading.get_ident():
                raise RuntimeError(
                    f"{unit.label} was called while another thread runs a sharded model. The ranks could not "
                    "keep such calls in one order, so make them from one thread at a time."
                )
        else:
            running = self._forward = self._begin_forward()
        frame = Frame(unit, running, inputs)
        running.depth += 1
        try:
            self._bind(frame)
        except BaseException:
            self.exit(frame, failed=True)
            raise
        return frame

    def exit(self, frame: Frame, failed: bool = False, output: Any = None) -> None:
        running, capture = frame.running, frame.capture
        running.depth -= 1
        if frame.hooked:
            _torch.pop_saved_tensor_hooks()
        for bindings, shown in frame.summoned:
            bindings.show(shown)
        error = None
        for handle in frame.handles:
            error = handle.unbind() or error
            handle.holders -= 1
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
        if not running.depth:
            running.tape = None
        if running is self._forward:  # a recomputed unit stays gathered: its backward comes next
            self._leave_forward(frame, failed or error is not None)
        if error is not None and not failed:
            raise error

    def _begin_forward(self) -> Pass:
        self.settle()
        for reference in self._lingering:
            if handle := reference():
                handle.reshard()
        self._lingering = []
        trains = torch.is_grad_enabled()
        return Pass("a forward" if trains else "a forward without gradients", trains)

    def _bind(self, frame: Frame) -> None:
        unit, running, full_precision = frame.unit, frame.running, frame.unit.full_precision
        handles, summoned = [], []
        for handle in unit.handles:
            if not handle.bound:  # or else it belongs to an enclosing call, to backward or to a summon
                handles.append(handle)
            if handle.summoned:
                summoned.append(handle)
        if not running.opened.issuperset(handles) or (running.depth == 1 and running is self._forward):
            running.open(unit.family, unit.label)
        for handle in handles:
            handle.holders += 1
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
            frame.summoned += map(_refuse_backward, summoned)
            for handle in handles:
                handle.gradient.full_precision = full_precision
            running.tape = running.tape or Tape(running.opened, unit.family)
            frame.capture = self._capture(running.tape, unit, handles, lowered)
            weights = frame.capture.weights()
            _torch.push_saved_tensor_hooks(*frame.capture.hooks())
            frame.hooked = True
        elif torch.is_inference_mode_enabled():
            weights = [plain_weights(handle.views()) for handle in handles]
        else:
            # The forward may turn gradients on. Then they arrive on a tape of its own, and what it
            # saves keeps the gathered copy alive.
            with torch.enable_grad():
                weights = self._capture(Tape(running.opened, []), unit, handles, lowered).weights()
        for handle, each in zip(handles, weights, strict=True):
            handle.bind(each)

    def _capture(self, tape: Tape, unit: Unit, handles: list[FlatParamHandle], lowered: bool) -> Capture:
        uses, full_precision = [], unit.full_precision
        for handle in handles:
            trainable = handle.trainable()
            if trainable != handle.wrapped_trainable:
                handle.transport.channel.note(_frozen(handle, trainable))
            uses.append(Use(handle, handle.compute_dtype(full_precision), trainable, handle.versions()))
        kind = BlockCapture if unit.topology.beside else Capture
        return kind(self, tape, tape.begin(unit, uses, lowered))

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
        if backward_follows and not (resharding and running.depth):
            self._for_backward += frame.handles
            if resharding:
                self._lingering = [weakref.ref(handle) for handle in frame.handles]
        elif resharding and not failed:
            for handle in frame.handles:
                handle.reshard()
        if running.depth:
            return
        keep, self._for_backward, self._forward = self._for_backward, [], None
        if running.last_unit is not None:
            running.last_unit.learn_successor(False, None)
        try:
            if not failed:
                running.release(keep)
                running.close(may_defer=frame.capture is not None)
        except BaseException:
            failed = True
            raise
        finally:
            if failed:
                self._owed += running.abandon()

    # Backward

    def wake(self, tape: Tape, call: Call) -> None:
        if _torch.in_backward():  # a saved tensor can also be read from outside, to inspect a graph
            self._running_backward().wake(tape, call)

    def deliver(self, tape: Tape, call: Call, grads: list[tuple[FlatParamHandle, Any]]) -> None:
        self._running_backward().deliver(tape, call, grads)

    def _running_backward(self) -> Backward:
        if self._backward is None:
            self.settle()
            backward = self._backward = Backward()

            def finish() -> None:
                try:
                    hooks = backward.finish()
                except BaseException:  # its traceback keeps this callback alive, past any `zero_grad`
                    self._abandon_backward(backward)
                    raise
                self._backward = None
                for hook in hooks:
                    hook()

            # Autograd drops the callback unrun when backward fails, which is the only sign we get.
            self._callback = weakref.ref(finish, lambda _: self._abandon_backward(backward))
            _torch.after_backward(finish)
        return self._backward

    def _abandon_backward(self, backward: Backward) -> None:
        with self._abandoning:
            if self._backward is backward:
                self._backward = None
                self._owed += backward.abandon()
            if self._backward is None:
                self._callback = None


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


def _refuse_backward(handle: FlatParamHandle) -> tuple[Any, Any]:
    """Bind the summoned weights anew for one forward. Returns what to bind again after it."""
    bindings = handle.bindings()
    assert bindings is not None
    current: list[Any] = bindings.current()
    guarded = _NoBackward.apply(*current)
    bindings.show([new if old.requires_grad else old for old, new in zip(current, guarded, strict=True)])
    return bindings, current


RUNTIME = Runtime()
