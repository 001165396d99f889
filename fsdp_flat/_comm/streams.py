"""Streams and events. On the CPU, where work is done when its call returns, they do nothing."""

import contextlib
import enum
from typing import Any

import torch

Event = Any  # whatever `Streams.record` returns; None is an event that has passed
_NO_SWITCH = contextlib.nullcontext()


class Lane(enum.IntEnum):
    """The streams beside the one that computes."""

    GATHER = enum.auto()
    REDUCE = enum.auto()
    REPLICATE = enum.auto()
    UPLOAD = enum.auto()
    DOWNLOAD = enum.auto()


class Streams:
    """The interface, and its implementation for the CPU."""

    #: Whether memory that is freed stays with an allocator, from which it comes back at no cost.
    caches_memory = False

    def on(self, lane: Lane | None) -> contextlib.AbstractContextManager[Any]:
        """Make `lane` the current stream. None keeps the current one."""
        return _NO_SWITCH

    def record(self, lane: Lane | None = None) -> Event:
        """An event that follows all work so far on `lane`, or else on the current stream."""
        return None

    def wait(self, event: Event, lane: Lane | None = None) -> None:
        """Make later work on `lane`, or else on the current stream, follow `event`. The host goes on."""

    def block(self, event: Event) -> None:
        """Make the host wait for `event`."""


class _Switch:
    """Makes a stream current, and its device too.

    A `torch.Stream` is a context itself, but torch 2.11 cannot enter one twice, and leaving it starts a
    driver context on device 0 in a program that has passed `device_id` without setting its device.
    """

    def __init__(self, stream: torch.Stream, index: int) -> None:
        self._stream, self._before = stream, torch.accelerator.current_stream(index)
        self._device = torch.accelerator.device_index(index)

    def __enter__(self) -> None:
        self._device.__enter__()
        torch.accelerator.set_stream(self._stream)

    def __exit__(self, *exc_info: object) -> None:
        torch.accelerator.set_stream(self._before)
        self._device.__exit__()


class DeviceStreams(Streams):
    """An accelerator's streams. Each thread has its own current one, and backward runs in another thread."""

    caches_memory = True

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        # High priority, so that a short copy or collective does not queue behind a long kernel.
        self._lanes: dict[Lane | None, torch.Stream] = {
            lane: torch.Stream(device, priority=-1) for lane in Lane
        }

    def on(self, lane: Lane | None) -> contextlib.AbstractContextManager[Any]:
        return _NO_SWITCH if lane is None else _Switch(self._lanes[lane], self._index)

    def record(self, lane: Lane | None = None) -> Event:
        return (self._lanes.get(lane) or torch.accelerator.current_stream(self._index)).record_event()

    def wait(self, event: Event, lane: Lane | None = None) -> None:
        if event is not None:
            (self._lanes.get(lane) or torch.accelerator.current_stream(self._index)).wait_event(event)

    def block(self, event: Event) -> None:
        if event is not None:
            event.synchronize()


#: The streams of each device. A test may put simulated ones here before it wraps a model.
BY_DEVICE: dict[torch.device, Streams] = {}


def streams_for(device: torch.device) -> Streams:
    if device not in BY_DEVICE:
        BY_DEVICE[device] = Streams() if device.type == "cpu" else DeviceStreams(device)
    return BY_DEVICE[device]
