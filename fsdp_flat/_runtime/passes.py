"""A pass: one outermost forward, or one backward, from the first shard it reads to the last."""

import collections
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from .._base import _torch
from .._comm import Transport
from .._params.weight import grad_of, set_grad
from .._storage.flat_param import FlatParamHandle
from ..errors import ShardedError
from .capture import Capture
from .reductions import Reductions
from .schedule import Step
from .tape import Call, Tape
from .turns import TURNS
from .unit import Unit


class Frame:
    """A unit's forward while it runs."""

    def __init__(self, unit: Unit, running: "Pass", inputs: Any) -> None:
        self.unit, self.running, self.inputs = unit, running, inputs
        self.handles: list[FlatParamHandle] = []
        self.capture: Capture | None = None
        self.hooked = False
        #: The bindings of summoned handles, and what they showed before the call.
        self.summoned: list[tuple[Any, Any]] = []

    def show_summoned(self) -> None:
        for bindings, shown in self.summoned:
            bindings.show(shown)


class Pass:
    """What a pass has started, so that it can be finished, or undone after an exception."""

    def __init__(self, action: str, trains: bool = False) -> None:
        self.action = action
        self.thread = TURNS.caller()
        #: Turns false when the pass is over, even if an exception has skipped the code that ends it.
        self.is_running: Callable[[], bool] = lambda: True
        #: Whether it is a forward that a backward may follow.
        self.trains = trains
        #: The calls that are running, outermost first.
        self.frames: list[Frame] = []
        self.tape: Tape | None = None
        #: The handles whose shards have been made ready to gather.
        self.opened: set[FlatParamHandle] = set()
        #: The handles that this pass has held or gathered, in an order that all ranks share.
        self.gathered: dict[FlatParamHandle, None] = {}
        #: Those gathered for units that are expected next.
        self.ahead: list[FlatParamHandle] = []
        self.last_unit: Unit | None = None
        #: What a forward leaves gathered for its backward.
        self.for_backward: set[FlatParamHandle] = set()
        #: The weights that a forward has taken from units outside their calls, with their version then.
        self.lent: dict[Any, tuple[list[torch.Tensor], int]] = {}
        #: The handle whose turn it is to be checked for writes that leave no version.
        self.audited: FlatParamHandle | None = None
        self._transports: dict[Transport, None] = {}

    @property
    def depth(self) -> int:
        return len(self.frames)

    def join(self, transport: Transport) -> None:
        """Note that the pass must end with a round on this transport's channel."""
        if transport not in self._transports:
            self._transports[transport] = None
            transport.follow_compute()

    def open(self, handles: Iterable[FlatParamHandle], unit: str) -> None:
        """Make shards ready to gather. Whatever was gathered before may be stale, and is dropped."""
        by_transport = collections.defaultdict(list)
        for handle in handles:
            if handle not in self.opened and not handle.bound:
                by_transport[handle.transport].append(handle)
        if by_transport and (torch.jit.is_tracing() or torch.compiler.is_exporting()):
            raise ShardedError(
                f"torch.jit.trace and torch.export cannot record {unit}, which is sharded. Load its "
                "state_dict() into a model that is not wrapped, and export that."
            )
        action = f"began {self.action} of {unit}"
        for transport, members in by_transport.items():
            self.join(transport)
            moved = 0
            for index, handle in enumerate(members):
                handle.reshard()
                handle.gradient.release_memory()
                handle.evaluated = not (self.trains or isinstance(self, Backward))
                moved |= handle.has_moved() << index
                transport.publish(handle.shard, handle.compute_dtype())
            if moved := transport.open(action, moved):
                for index, handle in enumerate(members):
                    if moved >> index & 1:
                        handle.adopt()
                        transport.publish(handle.shard, handle.compute_dtype())
                transport.reopen(action)
            self.opened.update(members)
            for handle in members:
                if handle.has_kept_view:  # which may be read before the unit's own call
                    self.unshard(handle, handle.compute_dtype())
                    handle.views()

    def check_lent(self) -> RuntimeError | None:
        """At the end of a forward: the error to raise, if it has written to a weight that was lent."""
        lent, self.lent = self.lent, {}
        written = (key[0] for key, (weights, version) in lent.items() if weights[0]._version != version)
        return next((handle.write_error() for handle in written), None)

    def hold(self, handle: FlatParamHandle) -> None:
        self.gathered[handle] = None
        handle.holders += 1

    def unshard(self, handle: FlatParamHandle, dtype: torch.dtype) -> None:
        self.join(handle.transport)
        self.gathered[handle] = None
        handle.unshard(dtype)

    def release(self) -> None:
        """Wait for and drop what was gathered and is not in use, unconsumed prefetches included."""
        for handle in self.gathered:
            if not handle.holders and handle not in self.for_backward:
                handle.reshard()

    def close(self, may_defer: bool) -> None:
        for transport in self._transports:
            transport.close(f"finished {self.action}", may_defer=may_defer)

    def abandon(self, in_use: Collection[FlatParamHandle]) -> None:
        """After an exception at any line, tell the other ranks and put the handles at rest.

        It waits for no rank, and sets each state outright, so it can itself be cut short and repeated.
        `in_use` are the handles of a forward around this pass.
        """
        for transport in self._transports:
            transport.abandon(f"raised an exception in {self.action}")
        for frame in reversed(self.frames):
            frame.show_summoned()
        self.frames = []
        for handle in self.gathered:
            handle.holders = int(handle in in_use)
            if not handle.holders:
                if not handle.summoned and (bindings := handle.bindings()):
                    bindings.rest()
                handle.gather = None

    def wait_for_device(self) -> None:
        """The part of `abandon` that blocks the host, and so must wait until the ranks are in step."""
        for transport in self._transports:
            transport.finish_uploads()


class Backward(Pass):
    """Replays tapes: a call's end wakes it, and its beginning retires it."""

    def __init__(self) -> None:
        super().__init__("a backward")
        self._newest = Tape(set(), []).serial  # later tapes are recomputations
        self._cursors: dict[Tape, int] = {}  # how many of a tape's events are still to be replayed
        self._found_in: dict[Tape, int] = {}  # the id of the backward, which may be a nested one
        self._awake: dict[Call, list[tuple[FlatParamHandle, list[torch.Tensor]]]] = {}  # and what each bound
        self._families: dict[int, list[FlatParamHandle]] = {}
        self._reductions = Reductions()

    def wake(self, tape: Tape, call: Call) -> None:
        self._replay(tape, len(tape.events) if call.ended is None else call.ended)
        # Still asleep if autograd went out of order, or if backward runs inside the call's forward.
        self._wake(call)

    def deliver(self, tape: Tape, call: Call, grads: list[tuple[FlatParamHandle, Any]]) -> None:
        late = self._cursors.get(tape, len(tape.events)) <= call.began
        self._replay(tape, call.began + 1)
        for handle, each in grads:
            self._reductions.add(handle, each)
        grads.clear()  # the reduction decides how long they live
        if late:
            self._retire(call, call.trained)
        else:
            self._replay(tape, call.began)

    def average(self, handle: FlatParamHandle, grads: list[torch.Tensor | None]) -> None:
        """Reduce whole gradients that no call has delivered."""
        self._reductions.add(handle, [g if g is None else g.to(handle.topology.device) for g in grads])
        self._reduce(handle)

    def expect_gradient(self, handle: FlatParamHandle) -> None:
        self._reductions.touch(handle)

    def catch_up(self) -> None:
        """Before a recomputation, pass the calls that began after the node that asks for it.

        A rank that used none of such a call's weights has had no sign of its beginning.
        """
        if self.depth or (node := _torch.running_node()) is None:
            return
        number, backward_id = _torch.node_number(node), _torch.backward_id()
        # A checkpoint that works through hooks recomputes from any of its nodes, before its calls are done.
        within_checkpoint = _torch.saved_tensor_hooks() is not None
        for tape, cursor in list(self._cursors.items()):
            # Each thread numbers its own nodes, and an accelerator recomputes on another than forward's.
            for at in reversed(range(cursor if self._found_in[tape] == backward_id else 0)):
                call = tape.events[at]
                if call.first_node <= number:
                    if at == call.began:
                        break
                elif within_checkpoint and call.saved_elsewhere:
                    break
                elif at == call.began:
                    self._replay(tape, at)

    def finish(self) -> list[Callable[[], object]]:
        """Bring every unit to rest. Returns the calls of hooks that have waited for the gradients."""
        self._replay_newer(-1)
        for call in list(self._awake):
            self._retire(call, call.trained)
        for family in self._families.values():  # held back by `no_sync`, in a unit not called since
            for handle in filter(self._reductions.is_overdue, family):
                self._reduce(handle)
        self._reductions.wait()
        self.release()
        return self._reductions.publish(self._transports, f"finished {self.action}")

    def abandon(self, in_use: Collection[FlatParamHandle]) -> None:
        super().abandon(in_use)
        for call, bound in self._awake.items():
            call.awake = False
            for _, leaves in bound:
                for leaf in leaves:
                    set_grad(leaf, None)
        self._awake = {}
        self._reductions.abandon()

    def wait_for_device(self) -> None:
        super().wait_for_device()
        self._reductions.wait_for_device()

    def _replay(self, tape: Tape, position: int) -> None:
        """Replay the tape's events from where it stands back to `position`, inclusive."""
        cursors = self._cursors
        if len(cursors) > 1 or tape not in cursors:
            self._replay_newer(tape.serial)
            if tape not in cursors:
                cursors[tape], self._found_in[tape] = len(tape.events), _torch.backward_id()
                # An evaluation since the forward may have run on other weights, which were then put back.
                if evaluated := [handle for handle in tape.family if handle.evaluated]:
                    self.open(evaluated, evaluated[0].label)
                self.opened |= tape.opened
                self._families[id(tape.family)] = tape.family
                if tape.serial > self._newest:
                    # A rank that used none of its first unit's weights gets no sign of its beginning.
                    _torch.after_backward(lambda: self._replay(tape, 0))
        while cursors[tape] > position:
            cursors[tape] = at = cursors[tape] - 1
            for step, call in tape.backward_steps(at):
                if step is Step.WAKE:
                    self._wake(call)
                elif step is Step.RETIRE:
                    self._retire(call, call.reduces)
                else:
                    self._prefetch(call)

    def _replay_newer(self, serial: int) -> None:
        """Finish the tapes that were recorded after this one, the newest first."""
        newer = [tape for tape, left in self._cursors.items() if left and tape.serial > serial]
        for tape in sorted(newer, key=lambda each: -each.serial):
            self._replay(tape, 0)

    def _wake(self, call: Call) -> None:
        if call.awake:
            return
        bound = self._awake[call] = []
        call.awake = True
        for use in call.uses:
            self.hold(use.handle)
        for handle, dtype, _, _ in call.uses:
            if handle.summoned:
                raise RuntimeError(
                    f"A backward reached {call.label} inside summon_full_params. Run it outside."
                )
            self.unshard(handle, dtype)
        for handle, _, trainable, _ in call.uses:
            if not handle.bound:  # for a checkpoint inside the unit, which calls its modules again
                leaves = handle.leaves(trainable)
                bound.append((handle, leaves))
                handle.bind(leaves)
        call.weights_changed = any([use.handle.changes.any_since(use.versions) for use in call.uses])  # noqa: C419
        if buffers := call.buffers and call.buffers():
            buffers.lower()

    def _sleep(self, call: Call) -> None:
        """Undo `_wake`, and take the gradients that a reentrant checkpoint has left on the weights."""
        call.awake = False
        for handle, leaves in self._awake[call]:
            handle.unbind(check=False)
            grads = list(map(grad_of, leaves))
            if any(map(operator.is_not, grads, itertools.repeat(None))):
                for leaf in leaves:
                    set_grad(leaf, None)
                self._reductions.add(handle, grads)
        for use in call.uses:
            use.handle.holders -= 1
        del self._awake[call]

    def _retire(self, call: Call, reduces: list[FlatParamHandle]) -> None:
        if call in self._awake:
            self._sleep(call)
        for use in call.uses:
            if not use.handle.holders:
                use.handle.reshard()
        for handle in reduces:
            self._reduce(handle)

    def _prefetch(self, call: Call) -> None:
        for handle, dtype, _, _ in call.uses:
            if handle.gather is None and not handle.summoned:
                self.unshard(handle, dtype)

    def _reduce(self, handle: FlatParamHandle) -> None:
        gradient = handle.gradient
        self.join(handle.transport)
        if not gradient.sync and gradient.after_reduce is None:
            self._reductions.hold_back(handle)
            return
        for transport in gradient.shards, gradient.replicas:
            if transport is not None:
                self.join(transport)
        self._reductions.start(handle)
