"""Launches a step's compiled kernels without rebuilding their arguments.

Building them, and Triton's kernel cache lookup, take several times as long as the launch itself.
"""

import copy
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels.recorder import Recording

Binder = Callable[[list[Tensor]], Any]  # builds an argument from a run's tensors


class CompiledLaunch(NamedTuple):
    launcher: Callable[..., None] | None  # None in Triton's interpreter
    arguments: tuple[Any, ...]  # in the kernel's order
    device: torch.device


def bind_context(device: torch.device) -> None:
    """Make the CUDA context of `device`, which must be the current device, current in this thread.

    A new thread has no context until its first runtime call, and Triton encodes TMA descriptors before it binds one.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device.index)


def _create_descriptor_binder(descriptor: Any, slots: Mapping[int, int]) -> Binder:
    slot, template = slots[descriptor.base.data_ptr()], copy.copy(descriptor)
    template.base = None

    def bind(tensors: list[Tensor]) -> Any:
        bound = copy.copy(template)
        bound.base = tensors[slot]
        bind_context(bound.base.device)
        return bound

    return bind


def _create_binder(argument: Any, slots: Mapping[int, int]) -> Binder | None:
    """Return None for an argument without tensors."""
    if isinstance(argument, Tensor):
        return itemgetter(slots[argument.data_ptr()])
    if hasattr(argument, "block_shape"):  # a TMA descriptor
        return _create_descriptor_binder(argument, slots)
    if not isinstance(argument, tuple):
        return None
    binders = [_create_binder(field, slots) for field in argument]
    bound_fields = [(index, binder) for index, binder in enumerate(binders) if binder is not None]
    template = [field if binder is None else None for field, binder in zip(argument, binders, strict=True)]
    cls = type(argument)

    def bind(tensors: list[Tensor]) -> Any:
        fields = template.copy()
        for index, binder in bound_fields:
            fields[index] = binder(tensors)
        return tuple.__new__(cls, fields)

    return bind if bound_fields else None


class LoopExecutor:
    def __init__(self, recording: Recording, slots: Mapping[int, int], slot_count: int) -> None:
        launches: list[CompiledLaunch] = recording.launches
        if not launches or launches[0].launcher is None:
            raise LookupError("the recording has no compiled kernel")
        slots = {**slots, **{x.data_ptr(): slot for slot, x in enumerate(recording.temporaries, slot_count)}}
        self.device = launches[0].device
        self.temporaries = [(tensor.shape, tensor.dtype) for tensor in recording.temporaries]
        self.launches: list[Any] = [(launch.launcher, _create_binder(launch.arguments, slots)) for launch in launches]

    def run(self, tensors: list[Tensor], addresses: list[int]) -> None:
        device = self.device
        tensors = tensors + [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.temporaries]
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            for launcher, bind in self.launches:
                launcher(*bind(tensors))
