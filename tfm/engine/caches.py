"""`tfm.clear_caches`."""

from tfm.engine import cuda_graphs, kernel_backend, memory


def clear_caches() -> None:
    """Free this process's cached contexts, checkpoints, plans and CUDA graphs. Later calls rebuild what they need."""
    memory.clear_tensor_caches()
    for runner in list(cuda_graphs.runners):
        runner.clear()
    for selector in list(kernel_backend.selectors.values()):
        selector.plans.clear()
