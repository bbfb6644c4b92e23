"""Adds bounds checks to Triton's interpreter, which otherwise accepts any address."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

indirect_tensors = []  # tensors that a kernel accesses through a table of addresses


def fill_with_invalid_values(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 127)  # as an e4m3 code, that is NaN


def install():
    from triton.runtime import interpreter

    from tfm.engine import Backend

    builder, extents = interpreter.InterpreterBuilder, []
    prepare, load, store = (
        interpreter.GridExecutor._init_args_hst,
        builder.create_masked_load,
        builder.create_masked_store,
    )

    def record_extents(executor, arguments, keywords):
        prepared = prepare(executor, arguments, keywords)
        extents.clear()
        for leaf in pytree.tree_leaves((prepared, indirect_tensors)):
            if isinstance(leaf, torch.Tensor) and leaf.numel():
                last = sum((size - 1) * stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True))
                extents.append((leaf.data_ptr(), leaf.data_ptr() + last * leaf.element_size()))
        return prepared

    def check_bounds(pointers, mask):
        addresses = pointers.data[np.broadcast_to(getattr(mask, "data", mask), pointers.data.shape).astype(bool)]
        if addresses.size and not any(
            first <= int(addresses.min()) and int(addresses.max()) <= last for first, last in extents
        ):
            raise IndexError("a kernel accessed memory outside its arguments")

    def load_checked(self, pointers, mask, *args, **keywords):
        check_bounds(pointers, mask)
        return load(self, pointers, mask, *args, **keywords)

    def store_checked(self, pointers, value, mask, *args, **keywords):
        check_bounds(pointers, mask)
        return store(self, pointers, value, mask, *args, **keywords)

    interpreter.GridExecutor._init_args_hst = record_extents
    builder.create_masked_load, builder.create_masked_store = load_checked, store_checked
    # Outside debug mode the interpreter computes and discards each overflow check, which takes 10% of its time.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # Fill new outputs with NaN, so that an unwritten element fails the comparison.
    empty = Backend.empty
    Backend.empty = lambda *arguments, **keywords: fill_with_invalid_values(empty(*arguments, **keywords))
