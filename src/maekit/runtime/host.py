"""Settings of the whole process that make a run quicker. Each is undone afterwards, as the caller may be a notebook."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# glibc cannot report its settings. These are its own, in a process that has freed a large block.
_USUAL_MALLOC = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def torch_settings(device: torch.device, threads: int) -> Iterator[None]:
    """Also puts back the state of torch's random numbers, which training seeds."""
    threads_before = torch.get_num_threads()
    benchmark_before = torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads_before)
        torch.backends.cudnn.benchmark = benchmark_before


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and the next step pays page faults for it again."""
    tuned_by_user = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or tuned_by_user:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        for parameter, value in _USUAL_MALLOC.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


@contextmanager
def tf32_products() -> Iterator[None]:
    """Let a GPU's tensor cores multiply fp32 matrices, as they already do its convolutions."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
