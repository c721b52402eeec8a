"""Two ranks equal one process with twice the batch.

The single process replays the batches that the ranks drew, so the results differ only by rounding. The loss is
cross-entropy without warps, a mean over equally many voxels per patch; soft Dice is pooled within each rank's batch.
The optimiser is SGD, because Adam and Muon would hide gradients that are summed instead of averaged.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import daunet

TRAINERS = Path(__file__).with_name("replay_trainers.py")
STEP_COUNT = 10
MAX_RELATIVE_ERROR = 1e-3


def load_weights(model):
    return torch.cat([tensor.flatten() for key, tensor in sorted(load_file(model).items()) if key.startswith("0.")])


def assert_equal_updates(start_model, actual_model, expected_model):
    start, actual, expected = map(load_weights, (start_model, actual_model, expected_model))
    assert (actual - expected).norm() < MAX_RELATIVE_ERROR * (expected - start).norm()


def run_two_ranks(code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen([sys.executable, "-c", code], env=environment | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def arguments(shift_dataset, source_model):
    """Keyword arguments of daunet.train, for labelled target scans on which the source model has large gradients."""
    settings = {"loss": "cross_entropy", "warp_probability": 0, "optimiser": "sgd", "learning_rate": 0.01}
    return {
        "dataset": shift_dataset.name,
        "source": "stripes",
        "steps": STEP_COUNT,
        "settings": settings,
        "start_from": str(source_model),
        "device": "cpu",
        "workspace": str(shift_dataset.workspace),
    }


def test_two_ranks_equal_one_process_with_twice_the_batch(source_model, arguments, tmp_path):
    arguments["settings"]["batch_directory"] = str(tmp_path)
    two_ranks = arguments | {"trainer": f"{TRAINERS}:RecordingTrainer", "output": str(tmp_path / "two_ranks")}
    run_two_ranks(f"import daunet; daunet.train(**{two_ranks!r})")
    images = [torch.load(file)[0] for file in tmp_path.glob("step*_rank*.pt")]
    assert len(torch.stack(images).unique(dim=0)) == 2 * STEP_COUNT, "Each rank must draw its own batches."
    one_process = daunet.train(**arguments, trainer=f"{TRAINERS}:ReplayTrainer")
    assert_equal_updates(source_model, tmp_path / "two_ranks/model.safetensors", one_process.model)


def test_unchanged_model_fails_the_comparison(source_model, arguments):
    arguments["settings"]["learning_rate"] = 0
    run = daunet.train(**arguments, trainer="Baseline")
    with pytest.raises(AssertionError):
        assert_equal_updates(source_model, run.model, run.model)
