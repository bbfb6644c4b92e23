"""Records a step's launches instead of running them, so that a plan can replay them on other tensors."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recording(NamedTuple):
    """Keeps its tensors alive, so that their addresses stay distinct."""

    launches: list[Any]  # in the format of the backend's executor
    temporaries: list[Tensor]
    conversions: list[tuple[Tensor, Tensor]]  # each source, and its contiguous copy


class _LaunchState(threading.local):
    """How this thread's launches are handled."""

    recording: Recording | None = None
    offline_launches: list[Any] | None = None  # GPU launches are collected here, uncompiled
    offline_target: Any = None  # the GPU architecture that they target
    splits_keys = True
    checks_machine_code = False


state = _LaunchState()


@contextmanager
def override_state(**values: Any) -> Iterator[None]:
    previous = {name: getattr(state, name) for name in values}
    try:
        vars(state).update(values)
        yield
    finally:
        vars(state).update(previous)


def allocate_temporary(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an intermediate buffer between two launches, on the device of `like`."""
    tensor = like.new_empty(shape, dtype=dtype)
    if state.recording is not None:
        state.recording.temporaries.append(tensor)
    return tensor


def make_contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor`, contiguous and in `dtype`. A plan repeats the conversion in each run, so it is never stale."""
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    converted = tensor.to(dtype or tensor.dtype).contiguous()
    if state.recording is not None:
        state.recording.conversions.append((tensor, converted))
    return converted
