"""An encoded context: the KV caches that query rows need, tied to the model's weights."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tfm import storage
from tfm.runtime.state import convert_state, get_format_version


@dataclass(eq=False)
class Context:
    """The result of a model's `encode_context`, and the input of its `predict`."""

    tensors: dict[str, Tensor] = field(repr=False)
    batch_shape: tuple[int, ...]
    rows: int
    columns: int
    fingerprint: str = field(repr=False)

    @property
    def _first_key(self) -> Tensor:
        return next(tensor for name, tensor in self.tensors.items() if name.endswith(".k"))

    @property
    def device(self) -> torch.device:
        return self._first_key.device

    @property
    def dtype(self) -> torch.dtype:
        return self._first_key.dtype

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def to(self, device: torch.device | str | torch.dtype | None = None, dtype: torch.dtype | None = None) -> "Context":
        """Return a new context on another device or in another dtype.

        Args:
            device: Target device, or a dtype.
            dtype: Dtype of the keys and values. `torch.int8` quantizes them, which changes predictions slightly.
        """
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not dtype.is_floating_point and dtype != torch.int8:
            raise TypeError(f"dtype must be floating point or torch.int8, got {dtype}")
        tensors = self.tensors if dtype is None else convert_state(self.tensors, dtype)
        return replace(self, tensors={name: tensor.to(device) for name, tensor in tensors.items()})

    def save(self, path: storage.PathLike) -> None:
        """Write a safetensors file to `path` atomically."""
        fields = {name: getattr(self, name) for name in ("batch_shape", "rows", "columns", "fingerprint")}
        version = get_format_version(self.tensors)
        storage.save(path, "context", self.tensors, fields | {"shapes": self._get_shapes()}, version)

    @classmethod
    def load(cls, path: storage.PathLike, device: torch.device | str = "cpu") -> "Context":
        """Load a saved context from `path` onto `device`."""
        tensors, fields = storage.load(path, "context")
        try:
            context = cls(
                tensors, tuple(fields["batch_shape"]), fields["rows"], fields["columns"], fields["fingerprint"]
            )
            if tensors and context._get_shapes() == fields["shapes"]:
                return context.to(device)
        except (KeyError, TypeError):
            pass
        raise ValueError(f"{path} is an incomplete context: its tensors do not match its header")

    def _get_shapes(self) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in self.tensors.items()}
