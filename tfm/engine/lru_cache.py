"""A thread-safe LRU cache whose lookup runs in C."""

import functools
from typing import Any


class LruCache:
    """`get_entry(key)` returns `[value]`, or on a miss an empty list to append the value to."""

    def __init__(self, max_size: int) -> None:
        self.get_entry: Any = functools.lru_cache(max_size)(lambda key: [])

    def clear(self) -> None:
        self.get_entry.cache_clear()
