"""Jobs for `run_isolated`, whose worker must be able to import them."""

import os

import torch


def simulate_device_fault():
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cpu.synchronize = synchronize
    yield {"process": os.getpid()}


def create_jobs():
    yield "done", lambda: [1 / 0]
    yield "raises", lambda: [1 / 0]
    yield "faults the device", simulate_device_fault
    yield "dies", lambda: os._exit(1)
    yield "last", lambda: [{"process": os.getpid(), "device": torch.cpu.synchronize()}]
