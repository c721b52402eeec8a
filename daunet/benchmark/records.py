"""The stored results of a benchmark. The report is a function of these records and of the run directories.

Field names are the keys of benchmark.json, submission.json and environment.json.
"""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch

from daunet.evaluation import Metrics, Scores
from daunet.parallel import get_core_count
from daunet.storage import Record

BENCHMARK_FILE = "benchmark.json"
ENVIRONMENT_FILE = "environment.json"
BASELINE = "Baseline"
UPPER_BOUND = "Trained on target"
RECORDED_PACKAGES = ("daunet", "torch", "numpy", "scipy", "batchgenerators")


class Pair(NamedTuple):
    """A source domain and a target domain."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} → {self.target}"


class BenchmarkResult(Record):
    """The scores of one method and seed on the test scans of one pair's target, or the error of its run."""

    method: str
    pair: Pair
    seed: int | None = None  # None for a submission
    folder: Path | None = None  # the run directory, relative to the workspace's results directory
    scores: Scores | None = None
    error: str | None = None
    target_labels: int | None = None  # None if a submission does not state the number
    seconds: float | None = None
    adapted_to: str | None = None  # distinguishes the scores of a method's models on their common source domain

    @property
    def case_scores(self) -> dict[str, dict[str, Metrics]]:
        """The metrics by case and structure. Empty if the run failed."""
        return self.scores.cases if self.scores else {}


class Benchmark(Record):
    """All results of a benchmark.

    Attributes:
        subjects: The subject of each test case.
        references: For each target, a digest of the test scans and labels that were scored.
        cells: The results. Each trained model also has one for the pair (source, source).
    """

    format_version: Literal[1] = 1
    dataset: str
    note: str = ""
    pairs: tuple[Pair, ...]
    subjects: dict[str, str]
    references: dict[str, str] = {}
    cells: tuple[BenchmarkResult, ...] = ()

    @property
    def target_results(self) -> list[BenchmarkResult]:
        """The results on `pairs`, without those on the source domains."""
        return [result for result in self.cells if result.pair in self.pairs]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(result.method for result in self.target_results))

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(result.seed for result in self.cells if result.seed is not None))

    @property
    def failures(self) -> list[BenchmarkResult]:
        return [result for result in self.target_results if result.error]


class Environment(Record):
    """The hardware and the package versions that trained a run."""

    format_version: Literal[1] = 1
    hardware: str
    versions: str

    @classmethod
    def from_device(cls, device: torch.device) -> Self:
        """Describe this process, which trains on `device`."""
        accelerator = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        processor = f"{get_core_count()} cores ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
        packages = ", ".join(f"{name} {version(name)}" for name in RECORDED_PACKAGES)
        return cls(
            hardware=f"{accelerator}, {processor}, {platform.system()}",
            versions=f"Python {platform.python_version()}, {packages}",
        )
