"""The main memory available to this process: the minimum over the system, its cgroups and its rlimits."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from tfm.storage import suppress_file_errors

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _CgroupFiles(NamedTuple):
    """The file names of one cgroup version."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # memory.stat keys of the page cache, which counts as usage but is evictable


# Above memory.high a process is not killed, but throttled until it barely runs.
_VERSION_2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _CgroupFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


def _read_headrooms(group: Path, files: _CgroupFiles) -> list[int]:
    with suppress_file_errors():  # the group is not visible here
        texts = [(group / name).read_text().strip() for name in files.limits if (group / name).exists()]
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int((group / files.usage).read_text()) - sum(int(statistics.get(x, 0)) for x in files.reclaimable)
        return [int(text) - used for text in texts if text != "max"]
    return []


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yield the free bytes of the process's cgroup and its ancestors. A container may expose only the root."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Co-mounted controllers share a directory such as `cpu,memory`, which most systems also link as `memory`.
        mounts, files = ({controllers, "memory"}, _VERSION_1) if controllers else ({""}, _VERSION_2)
        process_group = Path(name.lstrip("/"))
        for mount, group in itertools.product(mounts, (process_group, *process_group.parents)):
            yield from _read_headrooms(CGROUPS / mount / group, files)


def _read_rlimit_headrooms() -> Iterator[int]:
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - used


def get_available_bytes() -> int:
    headrooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        headrooms += [*_read_cgroup_headrooms(), *_read_rlimit_headrooms()]
    return max(0, min(headrooms))
