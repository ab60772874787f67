"""Devices, precision, seeding, threads and CUDA graphs."""

import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

from icdt import UserError
from icdt.distributed import get_world_size

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Item = TypeVar("Item")
Output = TypeVar("Output")


def select_device(name: str | torch.device | None = None, precision: str | None = None) -> tuple[torch.device, str]:
    """Default to CUDA if it works, else the CPU, and to bf16 where it is native: emulated bf16 is slower than fp32."""
    with warnings.catch_warnings(action="ignore"):  # torch's own warning about an old driver is a paragraph
        has_cuda, gpu_count = torch.cuda.is_available(), torch.cuda.device_count()
    available = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    available += ["cuda", *(f"cuda:{i}" for i in range(gpu_count))] if has_cuda else []
    if name and str(name) not in available:
        raise UserError(f"no device {name!r}; available: {', '.join(available)}")
    if precision not in (None, *DTYPES):
        raise UserError(f"precision must be {' or '.join(DTYPES)}, not {precision!r}")
    if gpu_count and not has_cuda and not name:
        print("using the CPU: this torch cannot use the GPU, whose driver is probably too old", file=sys.stderr)
    device = torch.device(name or ("cuda" if has_cuda else "cpu"))
    if device.type == "cuda" and get_world_size() > 1:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if platform.libc_ver()[0] == "glibc":  # it returns large freed blocks to the system, and each step refaults them
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
    return device, precision or ("bf16" if has_bf16(device) else "fp32")


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and has_avx512 and torch.cpu._is_avx512_bf16_supported()


def set_seed(device: torch.device, *numbers: int) -> None:
    """Seed the CPU and `device` from `numbers`. torch.manual_seed is slower: it visits every backend."""
    seed = hash(numbers)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed % 2**63)


def map_on_threads(function: Callable[[Item], Output], items: Sequence[Item], worker_count: int) -> list[Output]:
    """Map `function` over `items` on at most `worker_count` threads, which share torch's intra-op threads."""
    thread_count, worker_count = torch.get_num_threads(), min(worker_count, len(items))
    if worker_count <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(thread_count)


def replay_as_cuda_graph(function: Callable[..., Output]) -> Callable[..., Output]:
    """Record the kernels of `function` once for each input shape, and replay them without its Python."""
    stream = torch.cuda.Stream()
    call_counts: dict[tuple, int] = {}
    graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, list[torch.Tensor], Output]] = {}

    def call_graph(*args: object) -> Output:
        shapes = tuple(x.shape for x in tree_leaves(args))
        call_counts[shapes] = call_counts.get(shapes, 0) + 1
        if call_counts[shapes] <= 3:  # compilation and the allocation of optimizer state cannot be recorded
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                output = function(*args)
            torch.cuda.current_stream().wait_stream(stream)
            return output
        if shapes not in graphs:
            graph, static_args = torch.cuda.CUDAGraph(), tree_map(torch.clone, args)
            with torch.cuda.graph(graph, stream=stream):
                graphs[shapes] = graph, tree_leaves(static_args), function(*static_args)
        graph, inputs, output = graphs[shapes]
        torch._foreach_copy_(inputs, tree_leaves(args))
        graph.replay()
        return output

    return call_graph
