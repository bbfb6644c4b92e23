"""Runs jobs in a worker process, and restarts it after a crash or a device fault.

After a CUDA fault, every later CUDA call of that process fails too.
"""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from multiprocessing.connection import Connection

import torch

from tfm.benchmark.records import Row

Job = tuple[str, Callable[[], Iterable[Row]]]  # a unique label, and a function that returns rows
JobFactory = Callable[[], Iterable[Job]]  # must be picklable, and return the same jobs in every process


def _has_device_fault(device: torch.device) -> bool:
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return True
    return False


def _run_worker(jobs: JobFactory, done: Collection[str], device: torch.device, parent: Connection) -> None:
    """Send each job's label and then its rows to `parent`, and None after the last job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends this process
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for label, job in jobs():
        if label in done:
            continue
        parent.send(label)
        rows: list[Row] = []
        try:
            for row in job():
                rows.append(row)
        except Exception as error:
            rows.append({"failure": f"{type(error).__name__}: {error}"[:300]})
        parent.send(rows)
        if _has_device_fault(device):
            return
    parent.send(None)


def _receive_messages(
    jobs: JobFactory, done: Collection[str], device: torch.device, deadline: float
) -> Iterator[object]:
    """Start a worker and yield its messages until it exits. Raise `TimeoutError` at `deadline`."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_run_worker, args=(jobs, done, device, sender))
    worker.start()
    sender.close()
    try:
        while receiver.poll(None if deadline == math.inf else max(0.0, deadline - time.monotonic())):
            message = receiver.recv()
            if message is None:
                worker.join(10)  # a normal exit runs its cleanup handlers
            yield message
        raise TimeoutError
    except EOFError:
        return
    finally:
        worker.kill()
        worker.join()


def run_isolated(
    jobs: JobFactory, device: torch.device, done: Collection[str] = (), timeout: float = math.inf
) -> Generator[list[Row], None, None]:
    """Yield the rows of each job not in `done`, with its label as `job`. A failed job's row has a `failure`."""
    finished, deadline = set(done), time.monotonic() + timeout
    while True:
        label, previous_count = None, len(finished)
        try:
            for message in _receive_messages(jobs, finished, device, deadline):
                if message is None:
                    return
                if isinstance(message, str):
                    label = message
                    finished.add(label)
                elif isinstance(message, list):
                    yield [{"job": label} | row for row in message]
                    label = None
        except TimeoutError:
            yield [{"job": label or "the remaining jobs", "failure": "timed out"}]
            return
        if label is not None:
            yield [{"job": label, "failure": "worker process died"}]
        if len(finished) == previous_count:
            raise RuntimeError("the worker process could not start a job; its error is above")
