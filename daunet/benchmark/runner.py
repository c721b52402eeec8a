"""`run_benchmark`: validate the options, run the trials, add the submissions and write the report."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from daunet.benchmark import grid
from daunet.benchmark.executors import LocalExecutor, SlurmExecutor, run_trials
from daunet.benchmark.grid import MethodSpec
from daunet.benchmark.records import BENCHMARK_FILE, UPPER_BOUND, Benchmark
from daunet.benchmark.report import Report, ReportDirectory, write_report
from daunet.benchmark.submissions import add_submission, hash_test_data, load_submitted_results
from daunet.datasets import Dataset, check_dataset, open_dataset
from daunet.errors import DaunetError, raise_problems
from daunet.planning.recipes import load_recipe
from daunet.preprocessing.cache import PreprocessingCache
from daunet.runs.options import parse_budget
from daunet.workspace import PathLike, Workspace, expand_path

log = logging.getLogger(__name__)


def run_benchmark(
    dataset: PathLike,
    methods: Sequence[MethodSpec] = (),
    pairs: Sequence[str] = (),
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seeds: Sequence[int] = (0,),
    target_labels: int | None = None,
    recipe: str | None = None,
    settings: Mapping[str, Any] | None = None,
    monitor: bool = False,
    device: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    submit: tuple[str, PathLike] | None = None,
    note: str = "",
    output: PathLike | None = None,
    workspace: PathLike | None = None,
) -> Report:
    """Train every method on every domain pair with the same budget, and write a report. Repeating a call resumes it.

    Args:
        dataset: A name in the workspace, or the directory of an nnU-Net or Decathlon dataset.
        methods: Trainers, as for `train`. A name may be followed by settings and a limit on target labels, as in
            "Adversarial max_lambda=0" or "Auto target_labels=0". The Baseline always runs.
        pairs: Each as "source:target". By default all pairs that have the required labels.
        minutes: The total training time per model. Excludes `steps`.
        steps: The total number of training steps per model.
        seeds: The grid is trained once per seed.
        target_labels: The limit for the methods that set none. For a submission, the number that it used.
        recipe: The name of a paper's plan and settings.
        settings: Each applies to every method that has this setting.
        monitor: Plot the Dice on labeled target training scans that training does not use.
        device: Comma-separated devices, each of which executes one run at a time. By default all GPUs.
        slurm: Run on a Slurm cluster, with these parameters for submitit.
        submit: A method name and a directory of masks to add to the last benchmark. Without `methods` or a budget,
            nothing is trained.
        note: A sentence for the report, such as the origin of the data.
        output: The report directory. By default `results/NAME/benchmark` in the workspace.
        workspace: By default $DAUNET_WORKSPACE, or else ./daunet_workspace.

    Raises:
        DaunetError: On invalid input, or after the report is written if any run failed.
    """
    options = grid.SharedOptions(parse_budget(minutes, steps), recipe and load_recipe(recipe).name, monitor)
    if not seeds or min(*seeds, target_labels or 0) < 0:
        raise DaunetError(f"Expected one or more seeds and no negative value, got {seeds=} and {target_labels=}.")
    paths = Workspace.locate(workspace)
    data = open_dataset(dataset, paths, domains=())
    default_directory = paths.results / data.name / "benchmark"
    output_directory = expand_path(output).absolute() if output else default_directory
    ReportDirectory(output_directory, data.name).check_files()
    ReportDirectory(default_directory, data.name).check_files([BENCHMARK_FILE])

    if submit and not (methods or options.budget):
        training_flags = {"--seeds": list(seeds) != [0], "--recipe": recipe, "--set": settings, "--monitor": monitor}
        training_flags |= {"--slurm": slurm is not None}
        if unused_flags := ", ".join(name for name, value in training_flags.items() if value):
            raise DaunetError(
                f"--submit alone trains nothing, so {unused_flags} cannot take effect. Omit {unused_flags}, "
                "or add --methods, --minutes or --steps to train too."
            )
        benchmark, trials = _load_last_benchmark(data, pairs, [output_directory, default_directory]), []
    else:
        benchmark = _create_benchmark(data, pairs)
        specs = methods or grid.select_default_methods(data, benchmark.pairs, target_labels)
        parsed_methods = grid.parse_methods(specs, settings or {}, target_labels)
        trials = grid.build_trials(data, parsed_methods, benchmark.pairs, seeds, options)
    trained_methods = [*benchmark.methods, *(trial.method.name for trial in trials)]

    domains = [domain for domain in data.domains if any(domain in pair for pair in benchmark.pairs)]
    check_dataset(data.select_domains(domains))
    cache = PreprocessingCache(data, paths, domains)  # shared by all trials, so that they get the same plan
    benchmark = _record_test_data(benchmark, cache)
    executor = LocalExecutor(cache, device) if slurm is None else SlurmExecutor(cache, device, slurm)
    if submit:
        method, mask_directory = submit[0].strip(), expand_path(submit[1])
        add_submission(method, mask_directory, benchmark.pairs, cache, target_labels, trained_methods)
    output_directory.mkdir(parents=True, exist_ok=True)  # an unwritable path must fail before training

    results = list(benchmark.cells)
    for trial, trial_result in zip(trials, run_trials(trials, executor) if trials else [], strict=True):
        results += grid.split_trial_result(trial, trial_result, benchmark.pairs, paths.results)
    results += load_submitted_results(cache, benchmark.pairs, trained_methods)
    results.sort(key=lambda result: result.method == UPPER_BOUND)
    benchmark = benchmark.model_copy(update={"cells": tuple(results), "note": note or benchmark.note})
    return _save_and_report(benchmark, cache, output_directory, default_directory)


def _create_benchmark(dataset: Dataset, pair_specs: Sequence[str]) -> Benchmark:
    return Benchmark(dataset=dataset.name, pairs=grid.select_pairs(dataset, pair_specs), subjects={})


def _load_last_benchmark(dataset: Dataset, pair_specs: Sequence[str], directories: Sequence[Path]) -> Benchmark:
    """Return the first benchmark of `dataset` in `directories`, without its submissions, or else an empty one."""
    empty = _create_benchmark(dataset, pair_specs)
    saved = (Benchmark.load(path / BENCHMARK_FILE) for path in directories if (path / BENCHMARK_FILE).exists())
    last = next((benchmark for benchmark in saved if benchmark.dataset == dataset.name), None)
    if last is None:
        return empty
    if pair_specs and set(empty.pairs) != set(last.pairs):
        raise DaunetError(f"The last benchmark has other pairs: {', '.join(map(str, last.pairs))}. Omit --pairs.")
    return last.model_copy(update={"cells": tuple(result for result in last.cells if result.seed is not None)})


def _record_test_data(benchmark: Benchmark, cache: PreprocessingCache) -> Benchmark:
    """Set `subjects` and `references` from the current test data. Raise if existing scores stem from other data."""
    subjects = {case.name: case.subject for case in cache.dataset.cases if case.test}
    references = hash_test_data(cache, benchmark.pairs)
    is_unchanged = subjects.items() <= benchmark.subjects.items() and references.items() <= benchmark.references.items()
    if benchmark.cells and not is_unchanged:
        raise DaunetError(
            f"The test scans or masks of {benchmark.dataset} have changed since its last benchmark. Repeat that first."
        )
    return benchmark.model_copy(update={"subjects": subjects, "references": references})


def _save_and_report(
    benchmark: Benchmark, cache: PreprocessingCache, output_directory: Path, default_directory: Path
) -> Report:
    """Write the report, and a copy of benchmark.json in `default_directory`, where a later --submit finds it."""
    failures = [f"{result.method}, {result.pair}, seed {result.seed}: {result.error}" for result in benchmark.failures]
    if not any(result.scores and result.scores.structures for result in benchmark.target_results):
        raise_problems("There are no scores to report", failures or ["No test scan's mask contains any structure."])
    ReportDirectory(default_directory, benchmark.dataset).write_benchmark(benchmark)
    report = write_report(benchmark, cache.dataset, cache.workspace.results, output_directory)
    log.info("\n%s\n\nReport: %s", report.summary, report.page)
    raise_problems(f"{report.page} is written, but these runs failed. Repeat the command to retry them", failures)
    return report
