"""Streams and events. On the CPU, where work is done when its call returns, they do nothing."""

import contextlib
import enum
from typing import Any

import torch

Event = Any  # whatever `Streams.record` returns; None is an event that has passed
_NO_SWITCH = contextlib.nullcontext()


class Lane(enum.Enum):
    """The streams beside the one that computes."""

    GATHER = enum.auto()
    REDUCE = enum.auto()
    REPLICATE = enum.auto()
    UPLOAD = enum.auto()
    DOWNLOAD = enum.auto()


class Streams:
    """The interface, and its implementation for the CPU."""

    def on(self, lane: Lane | None) -> contextlib.AbstractContextManager[Any]:
        """Make `lane` the current stream. None keeps the current one."""
        return _NO_SWITCH

    def record(self) -> Event:
        """An event that follows all work so far on the current stream."""
        return None

    def wait(self, event: Event) -> None:
        """Make later work on the current stream follow `event`. The host goes on."""

    def block(self, event: Event) -> None:
        """Make the host wait for `event`."""


class _Switch(torch.accelerator.device_index):
    """Makes a stream current.

    A `torch.Stream` is a context too, but torch 2.11 cannot enter one twice, and leaving it starts a
    driver context on device 0 in a program that has passed `device_id` without setting its device.
    """

    def __init__(self, stream: torch.Stream) -> None:
        super().__init__(stream.device_index)
        self._stream, self._before = stream, torch.accelerator.current_stream(stream.device_index)

    def __enter__(self) -> None:
        super().__enter__()
        torch.accelerator.set_stream(self._stream)

    def __exit__(self, *exc_info: object) -> None:
        torch.accelerator.set_stream(self._before)
        super().__exit__(*exc_info)


class DeviceStreams(Streams):
    """An accelerator's streams. Each thread has its own current one, and backward runs in another thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # High priority, so that a short copy or collective does not queue behind a long kernel.
        self._lanes = {lane: torch.Stream(device, priority=-1) for lane in Lane}

    def on(self, lane: Lane | None) -> contextlib.AbstractContextManager[Any]:
        return _NO_SWITCH if lane is None else _Switch(self._lanes[lane])

    def record(self) -> Event:
        return torch.accelerator.current_stream(self._device.index).record_event()

    def wait(self, event: Event) -> None:
        if event is not None:
            torch.accelerator.current_stream(self._device.index).wait_event(event)

    def block(self, event: Event) -> None:
        if event is not None:
            event.synchronize()


#: The streams of each device. A test may put simulated ones here before it wraps a model.
BY_DEVICE: dict[torch.device, Streams] = {}


def streams_for(device: torch.device) -> Streams:
    if device not in BY_DEVICE:
        BY_DEVICE[device] = Streams() if device.type == "cpu" else DeviceStreams(device)
    return BY_DEVICE[device]
