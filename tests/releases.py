"""Runs the adapter tests on each known library release: `python -m tests.releases DIRECTORY [--oldest]`."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import typer

from tfm.adapters import registry

# tabpfn 8.0 imports its telemetry, which the tests turn off.
TELEMETRY_PACKAGES = [
    "tabpfn-common-utils",
    "posthog",
    "backoff",
    "distro",
    "platformdirs",
    "requests",
    "urllib3",
    "nvidia-ml-py",
]


def install_release(directory, requirement):
    """Install `requirement` under `directory` and return its path. Other packages come from the environment."""
    target = directory / requirement.replace("==", "-")
    if not target.exists():
        extras = TELEMETRY_PACKAGES if requirement.startswith("tabpfn==8.0.") else []
        if requirement.startswith(("tabpfn==8.", "tabpfn==9.")):
            extras = [*extras, "scikit-learn<1.10"]  # they import private names that it has dropped
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target]
        subprocess.run([*pip, requirement, *extras], check=True)
    return str(target.resolve())


def main(directory: Path, oldest: bool = False):
    releases_by_library, failed = [], []
    for path in sorted(Path(registry.__file__).parent.glob("*/fingerprints.json")):
        distribution = registry.get_adapter(path.parent.name).distribution
        releases_by_library.append(
            [f"{distribution}=={release}" for release in json.loads(path.read_text())["releases"]]
        )
    # The libraries are independent, so one run tests one release of each.
    for releases in itertools.islice(itertools.zip_longest(*releases_by_library), 1 if oldest else None):
        requirements = list(filter(None, releases))
        print(*requirements, flush=True)
        path = os.pathsep.join(install_release(directory, requirement) for requirement in requirements)
        environment = os.environ | {"PYTHONPATH": path, "TABPFN_DISABLE_TELEMETRY": "1"}
        if subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests/adapters/test_releases.py"], env=environment
        ).returncode:
            failed += requirements
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    typer.run(main)
