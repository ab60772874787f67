"""torchrun's process group. Without torchrun there is one process, and these functions do nothing."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

Item = TypeVar("Item")


def get_world_size() -> int:
    """Read only under torchrun: schedulers also export RANK and WORLD_SIZE to single-process jobs."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    if get_world_size() > 1:
        # The optimizers import this. A later import keeps the group's threads alive, and they can abort the exit.
        importlib.import_module("torch._dynamo")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if get_world_size() > 1:
            dist.destroy_process_group()


def broadcast_object(value: Item) -> Item:
    """Return rank 0's `value` in every process."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_reduce_mean(tensors: list[torch.Tensor]) -> None:
    """Replace each tensor by its mean over the processes."""
    if get_world_size() > 1:
        flat = nn.utils.parameters_to_vector(tensors) / get_world_size()
        dist.all_reduce(flat)
        nn.utils.vector_to_parameters(flat, tensors)
