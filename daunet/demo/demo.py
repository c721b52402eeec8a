"""`run_demo`: write simulated scans as NIfTI files, then import, plan and benchmark them."""

import filecmp
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from daunet.benchmark.report import Report, ReportDirectory
from daunet.benchmark.runner import run_benchmark
from daunet.demo.head import generate_head_phantom
from daunet.demo.pelvis import generate_pelvis_phantom
from daunet.devices import select_device
from daunet.errors import match_name, raise_problems
from daunet.imaging import Volume, write_nifti
from daunet.importing.importer import import_scans
from daunet.parallel import map_collecting_errors
from daunet.preprocessing.plan_and_preprocess import plan_and_preprocess
from daunet.runs.options import parse_budget
from daunet.workspace import PathLike, expand_path

log = logging.getLogger(__name__)

OVERLAY_FILE = "overlay.png"
SEEDS_PER_SPLIT = 1000


@dataclass(frozen=True)
class DomainSplit:
    """The image and label directories of one domain's training or test split."""

    domain: str
    test: bool
    images: Path
    labels: Path


@dataclass(frozen=True)
class DemoTask:
    """A simulated dataset and the benchmark to run on it."""

    dataset: str
    note: str
    generate_phantom: Callable[[int, str], tuple[Volume, Volume]]  # (seed, domain) -> (image, mask)
    domains: Mapping[str, str]  # the modality of each domain
    labels: Mapping[int, str]  # the phantom's other label values become background
    training_scan_count: int  # per domain
    test_scan_count: int
    pair: str
    methods: tuple[str, ...]
    minutes: float  # per model
    settings: Mapping[str, object] = field(default_factory=dict)  # ignored with a recipe
    monitor: bool = False

    def simulate_scans(self, root: Path) -> list[DomainSplit]:
        """Write the missing images and masks under `root`. Each scan has a different seed, and thus anatomy."""
        splits = [
            DomainSplit(domain, name == "test", root / domain / name / "images", root / domain / name / "labels")
            for domain in self.domains
            for name in ("train", "test")
        ]
        scans = [
            (split, SEEDS_PER_SPLIT * split_index + scan_index)
            for split_index, split in enumerate(splits)
            for scan_index in range(self.test_scan_count if split.test else self.training_scan_count)
        ]
        _, problems = map_collecting_errors(lambda scan: self._write_scan(*scan), scans, "Simulating")
        raise_problems("Simulation failed", problems)
        return splits

    def _write_scan(self, split: DomainSplit, seed: int) -> None:
        paths = [directory / f"{split.domain}_{seed:05d}.nii.gz" for directory in (split.images, split.labels)]
        if not all(path.exists() for path in paths):
            image, mask = self.generate_phantom(seed, split.domain)
            mask = replace(mask, array=mask.array * np.isin(mask.array, list(self.labels)))
            for volume, path in zip((image, mask), paths, strict=True):
                if not path.exists():
                    write_nifti(volume, path)


TASKS = {
    "head": DemoTask(
        dataset="SimulatedHeads",
        note="All scans are simulated: head phantoms on simulated MR scanners. Scores do not transfer to real scans.",
        generate_phantom=generate_head_phantom,
        domains={"standard": "MR", "lowfield": "MR", "ratio": "MR"},
        labels={1: "CSF", 2: "GM", 3: "WM"},
        training_scan_count=8,
        test_scan_count=6,
        pair="standard:ratio",
        methods=("Auto target_labels=0",),
        minutes=0.6,
    ),
    "bladder": DemoTask(
        dataset="SimulatedPelvises",
        note="All scans are simulated: pelvis phantoms in CT and cone-beam CT. Scores do not transfer to real scans.",
        generate_phantom=generate_pelvis_phantom,
        domains={"CT": "CT", "CBCT": "CBCT"},
        labels={1: "bladder"},
        training_scan_count=20,
        test_scan_count=10,
        pair="CT:CBCT",
        methods=("Adversarial", "Adversarial max_lambda=0"),
        minutes=1,
        settings={"augment": False},  # as in the thesis
        monitor=True,
    ),
}


def run_demo(
    output: PathLike = "daunet_demo",
    task: str = "head",
    *,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: str | None = None,
    device: str | None = None,
) -> Report:
    """Simulate scans, then import, plan and benchmark them like real ones. Repeating a call resumes it.

    Args:
        output: The directory for `scans/`, `workspace/`, and the report in a subdirectory named after `task`.
        task: "head" adapts from one MR scanner to another. "bladder" runs the four experiments of Cuxart Garcia 2020.
        minutes: The training time per model. Excludes `steps`.
        steps: The number of training steps per model.
        recipe: The name of a paper's plan and settings. It runs at full length unless `minutes` or `steps` is set.
        device: The training device. By default the fastest.
    """
    task, root = match_name("demo task", task, TASKS), expand_path(output).absolute()
    demo, workspace, scan_directory = TASKS[task], root / "workspace", root / "scans" / task
    budget, device = parse_budget(minutes, steps), str(select_device(device))
    report_directory, overlay = ReportDirectory(root / task, demo.dataset), root / task / OVERLAY_FILE
    report_directory.check_files()
    median_figure = root / task / "figures" / "median_case.png"
    if overlay.is_file() and median_figure.is_file() and filecmp.cmp(overlay, median_figure, shallow=False):
        _copy_overlay(median_figure, report_directory)  # adds the copy that daunet 0.1 made to the output manifest
    report_directory.check_files([OVERLAY_FILE])
    log.info("%s\n\nSimulating scans in %s", demo.note, scan_directory)
    _import_splits(demo, demo.simulate_scans(scan_directory), workspace)
    plan_and_preprocess(demo.dataset, recipe=recipe, workspace=workspace)
    report = run_benchmark(
        demo.dataset,
        demo.methods,
        [demo.pair],
        minutes=minutes if budget or recipe else demo.minutes,
        steps=steps,
        recipe=recipe,
        settings={} if recipe else demo.settings,
        monitor=demo.monitor,
        device=device,
        note=demo.note,
        output=root / task,
        workspace=workspace,
    )
    _copy_overlay(report.figures["median_case"], ReportDirectory(root / task, demo.dataset))
    log.info("Contours of each method on the median test scan: %s", overlay)
    return report


def _copy_overlay(figure_path: Path, report_directory: ReportDirectory) -> None:
    with report_directory.write_file(OVERLAY_FILE) as partial_path:
        shutil.copyfile(figure_path, partial_path)


def _import_splits(task: DemoTask, splits: list[DomainSplit], workspace: Path) -> None:
    import_logger = logging.getLogger("daunet.importing")
    previous_level = import_logger.level
    try:
        for split in splits:  # each import logs a summary of the whole dataset, so only the last one is shown
            import_logger.setLevel(previous_level if split is splits[-1] else logging.WARNING)
            arguments = split.domain, split.images, split.labels, split.test, task.domains[split.domain]
            import_scans(task.dataset, *arguments, label_names=task.labels, workspace=workspace)
    finally:
        import_logger.setLevel(previous_level)
