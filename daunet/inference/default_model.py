"""The workspace's record of the default model, which `daunet_predict` uses without `-m`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from daunet.errors import DaunetError
from daunet.storage import Record, lock_directory
from daunet.workspace import Workspace

LATEST_FILE = "latest.json"


class _DefaultRuns(Record):
    """Paths inside `results/` are relative to it, so that a workspace can be moved."""

    format_version: Literal[1] = 1
    folder: Path  # the directory of the run that finished last
    other_folds: tuple[Path, ...] = ()  # of the same cross-validation


def set_default_runs(directories: Sequence[Path], workspace: Workspace) -> None:
    """Make the ensemble of the runs in `directories` the default model."""
    results = workspace.results
    first, *others = (path.relative_to(results) if path.is_relative_to(results) else path for path in directories)
    with lock_directory(results, wait=True):
        _DefaultRuns(folder=first, other_folds=tuple(others)).save(results / LATEST_FILE)


def get_default_runs(workspace: Workspace) -> list[Path]:
    """Return the directory of the run that finished last, and those of the other folds of its cross-validation."""
    file = workspace.results / LATEST_FILE
    if not file.exists():
        raise DaunetError(f"No training has finished in {workspace.root}. Run daunet_train, or name a model with -m.")
    default = _DefaultRuns.load(file)
    directories = sorted(workspace.results / path for path in (default.folder, *default.other_folds))
    return list(filter(Path.exists, directories)) or directories  # deleted folds are dropped from the ensemble
