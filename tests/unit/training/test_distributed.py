"""Collectives between two ranks on the loopback interface."""

import logging
import os
import socket
import time
from datetime import timedelta

import torch

from daunet.training import distributed
from tests.helpers.engines import CPU


def wait_for_slow_first_rank(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    logging.disable(logging.DEBUG)
    with distributed.init_distributed(CPU):
        torch.distributed.group.WORLD.set_timeout(timedelta(seconds=0.2))
        time.sleep(0 if rank else 1)
        assert distributed.broadcast_object(rank) == 0
    assert logging.root.manager.disable == logging.DEBUG


def test_ranks_wait_for_first_rank_beyond_collective_timeout():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(wait_for_slow_first_rank, (port,), nprocs=2)
