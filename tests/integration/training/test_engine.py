"""Signals, locked files and the random state of the host process."""

import signal
from pathlib import Path

import pytest
import torch

import daunet
from daunet import BaseTrainer


def test_sigterm_saves_checkpoint_and_then_reaches_host_handler(workspace):
    class PreemptedTrainer(BaseTrainer):
        def after_step(self, step):
            if step.number == 1:
                signal.raise_signal(signal.SIGTERM)

    checkpoint_existed = []
    previous = signal.signal(signal.SIGTERM, lambda *_: checkpoint_existed.append(Path("run/checkpoint.pt").exists()))
    try:
        daunet.train("Spheres", PreemptedTrainer, "a", steps=3, output="run")
    except KeyboardInterrupt:
        pytest.fail("The host's handler returned, so training should continue.")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert checkpoint_existed == [True]


def test_locked_log_files_do_not_end_training(workspace, monkeypatch):
    replace_path = Path.replace

    def replace_unless_open(source, target):
        if target.name in ("metrics.csv", "curves.png"):
            target.touch()
            raise PermissionError(13, "The process cannot access the file")
        return replace_path(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    assert daunet.train("Spheres", "Baseline", "a", steps=1).model.exists()


def test_training_preserves_host_random_state(workspace):
    torch.manual_seed(1234)
    random_state = torch.get_rng_state()
    daunet.train("Spheres", "Baseline", "a", steps=1)
    assert torch.get_rng_state().equal(random_state)
