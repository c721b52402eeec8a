"""Contract tests for any trainer, which run in seconds on a synthetic dataset.

Example:
    def test_my_trainer():
        daunet.testing.check_trainer(MyTrainer)
"""

import inspect
import io
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from daunet.datasets import open_dataset
from daunet.errors import DaunetError
from daunet.imaging import Volume, write_nifti
from daunet.importing.importer import import_scans
from daunet.planning.plan import Budget
from daunet.preprocessing.cache import PreprocessingCache
from daunet.runs.config import resolve_run_config
from daunet.runs.options import TrainOptions
from daunet.runs.runner import build_trainer
from daunet.trainers.registry import find_trainer
from daunet.training.cohort import Access
from daunet.training.engine import Engine
from daunet.training.optimization import UpdateRunner
from daunet.training.trainer import BaseTrainer, Step
from daunet.workspace import Workspace

Weights = Mapping[str, Tensor]
SCAN_SHAPE = (16, 16, 16)


class ContractError(DaunetError, AssertionError):
    """Raised for a trainer that daunet_train would refuse."""


@dataclass(frozen=True)
class Trial:
    """A short run of `trainer` from random weights, from domain a to b of the synthetic dataset in `directory`."""

    trainer: str | type[BaseTrainer]
    settings: Mapping[str, Any]
    steps: int
    directory: Path

    def build_engine(self, target_labels: int | None = None) -> Engine:
        """Return a new engine on the CPU, whose trainer may read up to `target_labels` target labels."""
        trainer, workspace, budget = find_trainer(self.trainer), Workspace(self.directory), Budget(steps=self.steps)
        options = TrainOptions(trainer, ("a",), ("b",), budget, target_labels=target_labels, settings=self.settings)
        cache = PreprocessingCache(open_dataset("check", workspace), workspace)
        return Engine(build_trainer(resolve_run_config(options, cache, torch.device("cpu")), None), budget, seed=0)


def check_trainer(trainer: str | type[BaseTrainer], settings: Mapping[str, Any] | None = None, steps: int = 8) -> None:
    """Run every contract test on `trainer`, and raise an AssertionError that describes the first failure.

    One test spawns two processes, so call this from a test or under `if __name__ == "__main__":`.

    Args:
        trainer: A subclass of BaseTrainer, or any name that daunet_train accepts.
        settings: Overrides of the trainer's settings.
        steps: The length of each test run. It should give every stage at least one step.
    """
    with tempfile.TemporaryDirectory() as directory:
        trial = create_trial(trainer, settings or {}, steps, Path(directory))
        try:
            for check in (check_updates, check_resuming, check_label_leaks, check_distributed):
                check(trial)
        except DaunetError as error:
            raise ContractError(str(error)) from error


def create_trial(trainer: str | type[BaseTrainer], settings: Mapping[str, Any], steps: int, directory: Path) -> Trial:
    """Write the synthetic dataset under `directory`, and return a trial on it."""
    _write_dataset(directory / "original", shuffle_target_labels=False)
    return Trial(trainer, settings, steps, directory / "original")


def check_updates(trial: Trial) -> None:
    """Assert that each update changes only the parameters that it declares. The engine validates the saved model."""
    engine = trial.build_engine()
    engine.update_runners = [[_CheckedRunner(engine.trainer, u) for u in stage.updates] for stage in engine.stages]
    _train_to_end(engine)


class _CheckedRunner(UpdateRunner):
    def run(self, step: Step) -> None:
        declared = set(self.parameters)
        undeclared = {name: weight for name, weight in self.trainer.named_parameters() if weight not in declared}
        before: Weights = {name: weight.clone() for name, weight in undeclared.items()}
        super().run(step)
        _assert_equal(before, undeclared, f"The update '{self.update.name}' changed weights that it does not declare")


def check_resuming(trial: Trial) -> None:
    """Assert that resuming from a checkpoint after every step gives the weights of an uninterrupted run."""
    engine = trial.build_engine()
    while next(engine.iterate_steps(), None):
        checkpoint = io.BytesIO()
        torch.save(engine.state_dict(), checkpoint)
        engine = trial.build_engine()
        engine.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    actual, expected = _train_to_end(engine), _train_to_end(trial.build_engine())
    _assert_equal(actual, expected, "Resuming changed the weights. Keep all state in modules and buffers")


def check_label_leaks(trial: Trial) -> None:
    """Assert that shuffling the target labels before planning does not change the weights, with target_labels=0."""
    if find_trainer(trial.trainer).reads_target == Access.LABELS:
        return
    shuffled = replace(trial, directory=trial.directory.with_name("shuffled"))
    _write_dataset(shuffled.directory, shuffle_target_labels=True)
    actual, expected = (_train_to_end(variant.build_engine(target_labels=0)) for variant in (shuffled, trial))
    _assert_equal(actual, expected, "Target labels leaked into training. Read data only from step and self.cohort")


def check_distributed(trial: Trial) -> None:
    """Assert that two ranks, each with its own batches, end with the same weights."""
    if not isinstance(trial.trainer, str):  # a class from a file cannot be imported by its module's name
        trial = replace(trial, trainer=f"{inspect.getfile(trial.trainer)}:{trial.trainer.__name__}")
    torch.multiprocessing.spawn(_run_as_rank, (trial,), nprocs=2)
    first, second = (torch.load(trial.directory / f"rank{rank}.pt", weights_only=True) for rank in range(2))
    _assert_equal(first, second, "Two ranks ended with different weights. Change weights only through updates")


def _run_as_rank(rank: int, trial: Trial) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (trial.directory / "rendezvous").as_uri(), rank=rank, world_size=2)
    torch.save(_train_to_end(trial.build_engine()), trial.directory / f"rank{rank}.pt")
    dist.destroy_process_group()


def _train_to_end(engine: Engine) -> Weights:
    for _ in engine.iterate_steps():
        pass
    return engine.trainer.state_dict()


def _assert_equal(actual: Weights, expected: Weights, message: str) -> None:
    if differing := [name for name in actual if not actual[name].equal(expected[name])]:
        raise AssertionError(f"{message}. First difference: {differing[0]}.")


def _write_dataset(workspace: Path, shuffle_target_labels: bool) -> None:
    """Import the dataset "check" into `workspace`: domains a and b, each with three scans of noisy nested spheres."""
    for index, domain in enumerate("ab"):
        for number in range(3):
            rng = np.random.default_rng([index, number])
            radius = np.linalg.norm(np.indices(SCAN_SHAPE).T - rng.uniform(7, 8, 3), axis=-1)
            label = (radius < 6).astype(np.uint8) + (radius < 4)
            image = (label + 1.0) ** (1 + index) + rng.normal(0, 0.2, label.shape)
            label = rng.permuted(label) if shuffle_target_labels and domain == "b" else label
            for subdirectory, array in (("images", image.astype(np.float32)), ("labels", label)):
                write_nifti(Volume(array, np.eye(4)), workspace / domain / subdirectory / f"{domain}{number}.nii")
        import_scans("check", domain, workspace / domain / "images", workspace / domain / "labels", workspace=workspace)
