"""Maps any number of batch dimensions to the two that every kernel takes."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor


def split_batch_dims(tensors: Sequence[Tensor], batch_dims: int) -> Iterator[list[Tensor]]:
    """Yield views with exactly two batch dimensions, looping over those that cannot merge without a copy."""
    if batch_dims <= 2:
        yield [tensor[(None,) * (2 - batch_dims)] if batch_dims < 2 else tensor for tensor in tensors]
        return
    for dim in range(batch_dims - 1):
        if all(
            1 in tensor.shape[dim : dim + 2] or tensor.stride(dim) == tensor.stride(dim + 1) * tensor.shape[dim + 1]
            for tensor in tensors
        ):
            yield from split_batch_dims([tensor.flatten(dim, dim + 1) for tensor in tensors], batch_dims - 1)
            return
    shortest_dim = min(range(batch_dims), key=lambda dim: tensors[0].shape[dim])
    for slices in zip(*(tensor.unbind(shortest_dim) for tensor in tensors), strict=True):
        yield from split_batch_dims(slices, batch_dims - 1)


def split_batch_dims_by_name(tensors: Mapping[str, Tensor | None], batch_dims: int) -> Iterator[dict[str, Tensor]]:
    """Apply `split_batch_dims` to the tensors that are not None."""
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for views in split_batch_dims(list(present.values()), batch_dims):
        yield dict(zip(present, views, strict=True))
