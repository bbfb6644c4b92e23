"""Kernel configs by kernel, architecture, dtype and size class. Row and column counts never reach the compiler."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch

Softmax = Literal["exact", "running", "fixed", "split", "int8"]

FEW_QUERIES = 16
LONG_KEYS = 2048  # from this key count, a faster softmax mode outweighs its validity check
MAX_SPLIT_HEAD_DIM = 64
BLOCK_TOKENS = 128  # longest row that runs through a block in one kernel
TOKEN_KERNELS = ("projection", "post_attention", "split_linear")  # those of linear layers
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}  # bytes per program


class KernelConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    softmax: Softmax = "exact"  # see softmax.py, split.py and int8.py in device/
    sum_by_dot: bool = False
    use_tma: bool = False  # load keys and values by TMA where their strides allow it
    max_registers: int | None = None  # a limit raises occupancy
    prefetches_scores: bool = False  # warp-specialized: issue the next tile's scores with this tile's second GEMM
    warp_specialized: bool = False  # use `warp_specialized.py` where possible, with the two configs below
    polynomial_count: int = 0  # warp-specialized: exponentials, of every 8, that run on the FMA units

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": self.max_registers}


WARP_SPECIALIZED_CONFIG = KernelConfig(192, 128, 12, 4)  # plus one producer warp
RECOMPUTE_CONFIG = KernelConfig(64, 64, 4, 2)  # most programs exit early, so favor occupancy


class ConfigKey(NamedTuple):
    kernel: str
    size_class: str
    dtype: torch.dtype
    head_dim: int  # padded to a power of two; for a kernel of linear layers, the tokens' width

    @classmethod
    def parse(cls, name: str) -> "ConfigKey":
        kernel, size_class, dtype, head_dim = name.split("/")
        return cls(kernel, size_class, getattr(torch, dtype), int(head_dim))

    def __str__(self) -> str:
        return f"{self.kernel}/{self.size_class}/{str(self.dtype).removeprefix('torch.')}/{self.head_dim}"


ConfigTable = Mapping[str, KernelConfig | str]  # by str(ConfigKey); a string names one of PyTorch's attention backends
NO_CONFIGS: ConfigTable = MappingProxyType({})


def pad_channels(channels: int) -> int:
    """Round up to a power of two, and to the 16 channels that `tl.dot` needs."""
    return max(16, 1 << (channels - 1).bit_length())


def get_attention_key(queries: int, keys: int, head_dim: int, dtype: torch.dtype) -> ConfigKey:
    size_class = "few" if queries <= FEW_QUERIES else "long" if keys >= LONG_KEYS else "short"
    return ConfigKey("attention", size_class, dtype, pad_channels(head_dim))


def get_rope_key(queries: int, keys: int, head_dim: int, dtype: torch.dtype) -> ConfigKey:
    size_class = "few" if 4 * queries <= keys and queries <= FEW_QUERIES else "short" if keys <= 64 else "long"
    return ConfigKey("rope", size_class, dtype, pad_channels(head_dim))


def get_block_key(queries: int, keys: int, has_kv: bool, head_dim: int, dtype: torch.dtype) -> ConfigKey:
    if not has_kv:
        tile_queries = queries * (BLOCK_TOKENS // keys)  # queries per full key tile
        size_class = "packed" if queries == keys else "packed-few" if tile_queries <= FEW_QUERIES else "packed-some"
    elif queries <= FEW_QUERIES:
        size_class = "streamed-few"
    else:
        size_class = "resident" if keys == BLOCK_TOKENS else "streamed"
    return ConfigKey("block", size_class, dtype, head_dim)


def get_inducing_attention_key(head_dim: int, dtype: torch.dtype) -> ConfigKey:
    return ConfigKey("summary", "all", dtype, head_dim)


def get_token_key(kernel: str, x: torch.Tensor, dtype: torch.dtype) -> ConfigKey:  # x [..., width]
    return ConfigKey(kernel, "all", dtype, x.shape[-1])


def get_chunk_width(width: int) -> int:
    """Return the channels per chunk of a token. Wider chunks spill, and would pad width 192."""
    return min(pad_channels(width), 64)


def _has_large_smem(architecture: int) -> bool:
    return SHARED_MEMORY.get(architecture, 0) > 200_000


def _get_token_config(key: ConfigKey, architecture: int) -> KernelConfig:
    """`block_n` is the output channels of a projection, or the hidden channels of an MLP, per iteration."""
    token_bytes = key.head_dim * key.dtype.itemsize
    if not _has_large_smem(architecture):
        return KernelConfig(32 if token_bytes > 512 else 64, 32 if token_bytes <= 512 else 16, 4, 1)
    if token_bytes > 512:
        return KernelConfig(64, 32, 8, 2)
    return KernelConfig(128, 64 if key.dtype.itemsize == 2 else 32, 8, 2)


def _get_split_linear_config(key: ConfigKey, architecture: int) -> KernelConfig:
    return KernelConfig(128, 128, 8, 3) if _has_large_smem(architecture) else KernelConfig(64, 64, 4, 2)


def _get_tf32x3_config(head_dim: int, has_few_queries: bool = False) -> KernelConfig:
    """tf32x3 holds each operand twice."""
    block_n = 64 if head_dim <= 32 else 32 if head_dim <= 64 else 16
    block_m = 16 if has_few_queries or head_dim > 128 else 32 if head_dim > 64 else 64
    return KernelConfig(block_m, block_n, 4, 2 if head_dim <= 64 else 1)


def get_recompute_config(dtype: torch.dtype) -> KernelConfig:
    return RECOMPUTE_CONFIG._replace(block_n=16) if dtype == torch.float32 else RECOMPUTE_CONFIG


def get_backward_config(head_dim: int, dtype: torch.dtype) -> KernelConfig:
    """A program of attention's backward pass owns `block_m` tokens, and iterates over `block_n` of the others."""
    if dtype == torch.float32:
        return KernelConfig(32 if head_dim <= 64 else 16, 16, 4, 1)
    # At head dim 16, Triton 3.9's assembler serializes the wgmma of 64 x 64 tiles.
    return KernelConfig(64, 64 if 16 < head_dim <= 64 else 32, 4, 2)


def get_block_backward_config(width: int, architecture: int) -> KernelConfig:
    """A program of a block's backward steps holds several fp32 tiles of `block_m` whole tokens.

    64 tokens spill unless the products read their operands from shared memory. Triton 3.6 miscompiles one stage.
    """
    return KernelConfig(64 if width <= 128 and _has_large_smem(architecture) else 32, 32, 8, 2)


def _get_int8_config(key: ConfigKey, architecture: int) -> KernelConfig:
    """`block_n` is the same in all, since a tile's keys share a scale and no row may depend on its batch."""
    return KernelConfig(16 if key.size_class == "few" else 64, 128, 4, 3, "int8")


def _get_attention_config(key: ConfigKey, architecture: int) -> KernelConfig:
    row_bytes = key.head_dim * key.dtype.itemsize
    large_smem = _has_large_smem(architecture)
    if key.dtype == torch.float32:
        can_split = key[:2] == ("attention", "long") and key.head_dim <= MAX_SPLIT_HEAD_DIM
        if can_split:
            return KernelConfig(128, 64, 8, 3, "split") if large_smem else KernelConfig(64, 32, 4, 2, "split")
        return _get_tf32x3_config(key.head_dim, key.size_class == "few")
    if key.size_class == "few":
        return KernelConfig(
            16, 128 if row_bytes <= 128 and large_smem else 64 if row_bytes <= 256 else 32, 4, 3 - (row_bytes > 128)
        )
    if row_bytes > 256:
        return KernelConfig(64, 32, 8 if large_smem else 4, 2 if large_smem else 1)
    if key.size_class == "short" or key.kernel == "rope":
        return KernelConfig(64, 64, 4, 2)
    softmax: Softmax = "fixed" if key.dtype == torch.bfloat16 else "running"
    if row_bytes > 128 or not large_smem:
        return KernelConfig(128, 64 if row_bytes <= 128 or large_smem else 32, 8, 2, softmax)
    return KernelConfig(128, 128, 8, 3, softmax, sum_by_dot=architecture == 90, use_tma=architecture == 90)


def _get_rope_config(key: ConfigKey, architecture: int) -> KernelConfig:
    config = _get_attention_config(key, architecture)
    if key.head_dim == 16 and key.dtype != torch.float32 and key.size_class != "short":
        # A row of up to 128 cells then fits one key tile.
        return KernelConfig(16, 128, 4, 2) if key.size_class == "few" else KernelConfig(128, 128, 8, 2)
    # Angles take as many registers as the keys themselves, and wide heads fill shared memory.
    return config._replace(
        block_n=min(config.block_n, 64), num_stages=2 if key.head_dim * key.dtype.itemsize <= 64 else 1
    )


def _get_inducing_config(key: ConfigKey, architecture: int) -> KernelConfig:
    if architecture == 90:
        return KernelConfig(128, 128, 8, 2)
    return KernelConfig(128, 64, 8, 1)


def _get_block_config(key: ConfigKey, architecture: int) -> KernelConfig:
    block_m, block_n, num_warps = {
        "packed": (BLOCK_TOKENS, BLOCK_TOKENS, 8),
        "packed-some": (64, BLOCK_TOKENS, 8),
        "packed-few": (FEW_QUERIES, BLOCK_TOKENS, 8),
        "resident": (128, BLOCK_TOKENS, 8),
        "streamed": (128, 64, 8),
        "streamed-few": (FEW_QUERIES, 64, 4),
    }[key.size_class]
    return KernelConfig(block_m, block_n, num_warps, 2 if SHARED_MEMORY.get(architecture, 0) > 150_000 else 1)


_DEFAULTS = {
    "attention": _get_attention_config,
    "int8_attention": _get_int8_config,
    "rope": _get_rope_config,
    "summary": _get_inducing_config,
    "block": _get_block_config,
    "split_linear": _get_split_linear_config,
    "projection": _get_token_config,
    "post_attention": _get_token_config,
}


def get_config(key: ConfigKey, architecture: int, tuned: ConfigTable) -> KernelConfig:
    config = tuned.get(str(key))
    return config if isinstance(config, KernelConfig) else _DEFAULTS[key.kernel](key, architecture)


def _get_warp_specialized_variants(default: KernelConfig) -> list[KernelConfig]:
    base = default._replace(warp_specialized=True)
    by_addition = base._replace(sum_by_dot=False)
    return [
        base,
        by_addition,
        base._replace(prefetches_scores=True),
        *(base._replace(polynomial_count=count) for count in (1, 2)),
    ]


def get_first_use_candidates(key: ConfigKey, architecture: int) -> list[KernelConfig]:
    """Return the default config, and one config of each other loop."""
    by_loop: dict[object, KernelConfig] = {}
    for config in get_candidates(key, architecture):
        by_loop.setdefault((config.softmax, config.warp_specialized), config)
    return list(by_loop.values())


def get_candidates(key: ConfigKey, architecture: int) -> list[KernelConfig]:
    """Return the configs that `tfm tune` tries, the default first. A tuning file can name no other."""
    default = _DEFAULTS[key.kernel](key, architecture)
    others = [default._replace(num_stages=n) for n in (default.num_stages - 1, default.num_stages + 1) if n]
    if key.kernel == "attention" and key.size_class == "long" and key.dtype != torch.float32:
        high_occupancy = default._replace(block_n=64, max_registers=128, sum_by_dot=False)
        others += [
            default._replace(sum_by_dot=not default.sum_by_dot),
            default._replace(use_tma=False),
            default._replace(use_tma=False, sum_by_dot=False),
            default._replace(block_m=64, num_warps=4, num_stages=2),
            high_occupancy,
            high_occupancy._replace(use_tma=False),
        ]
        if key.head_dim == 64 and architecture == 90:
            others += _get_warp_specialized_variants(default)
    elif key.kernel == "int8_attention":
        if key.size_class == "long":
            others.append(default._replace(block_m=128, num_warps=8))
            others += [default._replace(warp_specialized=True)] * (architecture == 90)
    elif default.softmax == "split":
        others += [default._replace(block_m=64, num_warps=4, num_stages=2), _get_tf32x3_config(key.head_dim)]
    elif key.kernel in TOKEN_KERNELS:
        others.append(default._replace(block_m=64))
    elif key.size_class == "few":
        others += [default._replace(block_n=max(16, default.block_n // 2)), default._replace(num_warps=2)]
    elif key.kernel in ("attention", "rope"):
        others += [default._replace(block_m=128, block_n=block_n, num_warps=8) for block_n in (64, 128)]
    elif key.kernel == "summary":
        others += [default._replace(block_n=64), default._replace(block_m=64, block_n=64, num_warps=4)]
    elif key.size_class in ("resident", "streamed"):
        others.append(default._replace(block_m=64, num_warps=4))
    elif key.size_class in ("packed", "packed-some"):
        others = [config for config in others if config.num_stages > 1]  # ptxas also miscompiles num_stages=1
    return list(dict.fromkeys([default, *others]))


def choose_key_splits(programs: int, keys: int, block_n: int, multiprocessors: int) -> tuple[int, int]:
    """Return the split count and the keys per split, for `programs` programs per split.

    A wave is one program per multiprocessor. Choose the fastest split count that needs at most four waves, counting
    a program's prologue and combine as four key tiles.
    """
    tiles = max(1, -(-keys // block_n))
    if multiprocessors == 0:
        return 1, tiles * block_n

    def estimate_cost(num_splits: int) -> int:
        return -(-programs * num_splits // multiprocessors) * (-(-tiles // num_splits) + 4)

    max_splits = max(1, tiles // 4)
    num_splits = min(
        (min(max_splits, max(1, waves * multiprocessors // programs)) for waves in range(5)), key=estimate_cost
    )
    split_tiles = -(-tiles // num_splits)
    return -(-tiles // split_tiles), split_tiles * block_n
