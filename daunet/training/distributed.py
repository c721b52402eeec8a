"""Data-parallel training under torchrun. With a world size of 1, the collectives return their input unchanged."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from daunet.devices import select_device

# Rank 0 may wait for hours for a source model. A rank that dies closes its sockets, which ends the wait regardless.
BROADCAST_TIMEOUT = timedelta(days=14)

_broadcast_group: Any = None  # a process group inside init_distributed


@contextmanager
def init_distributed(device: torch.device) -> Iterator[torch.device]:
    """Initialise the process group if torchrun started this process, and yield the device of the local rank."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    global _broadcast_group
    if device.type == "cuda":
        device = select_device(f"cuda:{os.environ['LOCAL_RANK']}")
    logger = logging.getLogger("daunet")
    previous_level = logger.level
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        try:
            _broadcast_group = dist.new_group(backend="gloo", timeout=BROADCAST_TIMEOUT)
            if get_rank():  # emit INFO records on rank 0 only
                logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
            yield device
        finally:
            _broadcast_group = None
            logger.setLevel(previous_level)
            dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor in place by its mean over the ranks, with a single all-reduce."""
    if get_world_size() > 1 and tensors:
        flattened = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flattened)
        for tensor, total in zip(tensors, flattened.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape) / get_world_size())


def all_reduce_max(*values: float) -> list[float]:
    """Return each value's maximum over the ranks, so that all ranks take the same branch."""
    tensor = torch.tensor(values, dtype=torch.float64)
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def broadcast_object[Value](value: Value) -> Value:
    """Return the `value` of rank 0. The other ranks wait for it for up to BROADCAST_TIMEOUT."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, group=_broadcast_group, device=torch.device("cpu"))
    return objects[0]
