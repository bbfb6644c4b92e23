"""Versioned safetensors files, written atomically."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSIONS = {"checkpoint": 1, "context": 3}  # the newest that this release reads

PathLike = str | os.PathLike[str]


@contextmanager
def suppress_file_errors(*other_types: type[Exception]) -> Iterator[None]:
    """Suppress `OSError` and `other_types`, but not its subclass `TimeoutError`, which signal handlers raise."""
    suppressed: tuple[type[Exception], ...] = (OSError, *other_types)
    try:
        yield
    except TimeoutError:
        raise
    except suppressed:
        pass


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file, and saving would replace it")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors would leave the file private
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def compute_digest(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> str:
    """Return the SHA-256 of `fields` and the tensors' names, shapes and bytes. Saved fingerprints depend on it."""
    result = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        result.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        result.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()


def save(path: PathLike, kind: str, tensors: Mapping[str, Tensor], fields: Mapping[str, Any], version: int = 1) -> None:
    metadata = {"format": f"tfm-{kind}", "version": str(version), "fields": json.dumps(fields)}
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata["checksum"] = compute_digest(stored, {"fields": metadata["fields"]})
    try:
        with write_atomically(path) as temporary:
            save_file(stored, temporary, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path}: {error}") from error


def load(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a directory, not a tfm {kind}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"tfm-{kind}":
                raise ValueError(f"{path} is not a tfm {kind}: its format is {metadata.get('format')!r}")
            if int(metadata["version"]) > FORMAT_VERSIONS[kind]:
                raise ValueError(
                    f"{path} has {kind} format version {metadata['version']}, newer than the "
                    f"{FORMAT_VERSIONS[kind]} that this release reads; upgrade tfm-kernels"
                )
            # The tensors are mapped from the file: copy them, so that overwriting it later cannot change them.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            # The first release wrote no checksum.
            if "checksum" in metadata and metadata["checksum"] != compute_digest(
                tensors, {"fields": metadata["fields"]}
            ):
                raise ValueError(f"{path} is corrupt: its contents do not match its checksum")
            return tensors, json.loads(metadata["fields"])
    except (SafetensorError, KeyError, json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated, corrupt or not a tfm {kind}: {error}") from error
