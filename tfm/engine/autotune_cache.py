"""Persistent self-test results and best configs, in one file per device model, compiler and PyTorch version."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from tfm.engine.self_test import SelfTestResult
from tfm.storage import suppress_file_errors, write_atomically
from tfm_kernels.gpu import config_tables
from tfm_kernels.kernel import Config

FORMAT_VERSION = 2
LOCK_TIMEOUT_SECONDS = 60
# A config's keys in the file, in the order of its fields. An older file lacks the last ones.
_FILE_KEYS = "queries keys warps stages softmax sum_by_dot copy_engine registers overlap warp_roles polynomial_count"
_FIELDS = dict(zip(_FILE_KEYS.split(), config_tables.KernelConfig._fields, strict=True))
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _parse_config(key: str, stored: str | dict[str, Any], architecture: int) -> Config | None:
    """Return the stored config only if it is still a tuning candidate: any other might be incorrect."""
    if isinstance(stored, str):
        return stored
    config = config_tables.KernelConfig(**{_FIELDS[name]: value for name, value in stored.items()})
    return next(
        (x for x in config_tables.get_candidates(config_tables.ConfigKey.parse(key), architecture) if x == config), None
    )


class AutotuneCache:
    """A missing, corrupt or unwritable file is not an error: each process then repeats its tests and timings."""

    def __init__(self, identity: dict[str, str], architecture: int) -> None:
        """`identity` holds everything that timings depend on, with the device name under `device`."""
        self.identity, self.architecture = identity, architecture
        directory, name = os.environ.get("TFM_TUNING_DIR"), re.sub(r"\W+", "-", identity["device"]).lower()
        self.path = Path(directory or platformdirs.user_cache_dir("tfm"), f"{name}-{compute_digest(identity)}.json")
        self.version_1_path = Path(directory or os.path.expanduser("~/.cache/tfm"), f"{name}.json")
        self.load()

    @functools.cached_property
    def _lock(self) -> filelock.BaseFileLock:
        """Created on demand: filelock then installs an audit hook, which slows each `id()` in the process."""
        return filelock.FileLock(self.path.with_suffix(".lock"), timeout=LOCK_TIMEOUT_SECONDS, is_singleton=True)

    def load(self) -> None:
        configs: dict[str, Config | None] = {}
        self_tests: dict[str, SelfTestResult] = {}
        unconfirmed: set[str] = set()
        for path, version in ((self.version_1_path, 1), (self.path, FORMAT_VERSION)):
            with suppress_file_errors(*_PARSE_ERRORS):
                content = json.loads(path.read_text(encoding="utf-8-sig"))
                if content["version"] == version and content["identity"] == self.identity:
                    architecture, stored = content["architecture"], content["tiles"]
                    configs |= {key: _parse_config(key, config, architecture) for key, config in stored.items()}
                    self_tests |= {key: SelfTestResult(*x) for key, x in content.get("self_tests", {}).items()}
                    unconfirmed |= set(content.get("unconfirmed", ()))
        self.configs: dict[str, Config] = {key: config for key, config in configs.items() if config is not None}
        self.self_tests: dict[str, SelfTestResult] = self_tests
        self.unconfirmed_keys: set[str] = unconfirmed  # of configs that only one process has timed

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the reentrant file lock, and load what other processes have saved."""
        with contextlib.ExitStack() as stack:
            with suppress_file_errors(), contextlib.suppress(filelock.Timeout):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._lock)
            configs, self_tests = self.configs, self.self_tests
            self.load()
            self.configs, self.self_tests = configs | self.configs, self_tests | self.self_tests  # if it is unwritable
            yield

    def _write(self) -> None:
        content = {
            "version": FORMAT_VERSION,
            "identity": self.identity,
            "architecture": self.architecture,
            "tiles": {
                key: x if isinstance(x, str) else dict(zip(_FIELDS, x, strict=True)) for key, x in self.configs.items()
            },
            "unconfirmed": sorted(self.unconfirmed_keys),
            "self_tests": self.self_tests,
        }
        with write_atomically(self.path) as temporary:
            temporary.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def save_self_test(self, key: str, result: SelfTestResult) -> None:
        with self.lock(), suppress_file_errors():
            self.self_tests = self.self_tests | {key: result}
            self._write()

    def save_configs(self, configs: Mapping[str, Config], is_confirmed: bool = True) -> None:
        """Raises `OSError` if the file cannot be written. This process keeps the configs either way."""
        with self.lock():
            self.configs = self.configs | dict(configs)
            keys = self.unconfirmed_keys
            self.unconfirmed_keys = keys - configs.keys() if is_confirmed else keys | configs.keys()
            self._write()

    def clear(self) -> None:
        with self.lock():
            for path in (self.path, self.version_1_path):
                path.unlink(missing_ok=True)
            self.load()
