"""The benchmark grid: methods x domain pairs x seeds, as trials that each train one model."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import permutations
from pathlib import Path
from typing import Any, Self

import torch

from daunet.benchmark.records import BASELINE, UPPER_BOUND, BenchmarkResult, Pair
from daunet.datasets import Case, Dataset
from daunet.errors import DaunetError, match_name, raise_problems
from daunet.planning.plan import Budget
from daunet.preprocessing.cache import PreprocessingCache
from daunet.runs.config import RunConfig, resolve_run_config
from daunet.runs.options import TrainOptions
from daunet.runs.records import RESULT_FILE, RunResult
from daunet.trainers.registry import find_trainer
from daunet.training.cohort import Access
from daunet.training.settings import parse_settings
from daunet.training.trainer import BaseTrainer

log = logging.getLogger(__name__)

DEFAULT_METHODS = ("FineTuneFirst", "FineTuneLast", "MeanTeacher", "Unlearning", "Auto")
# By dataset, the domains of the default pairs. Saat et al. exclude the 1.5 T scanners.
DEFAULT_DOMAINS = dict.fromkeys(["CC359", "CC359_tissue"], ("ge", "philips", "siemens"))

MethodSpec = str | type[BaseTrainer]


@dataclass(frozen=True)
class Method:
    """A trainer with its settings and its limit on target labels, named as in "Adversarial max_lambda=0"."""

    name: str
    trainer: MethodSpec  # unresolved, because a worker process must import a file's class itself
    settings: Mapping[str, Any]
    target_labels: int | None


@dataclass(frozen=True)
class SharedOptions:
    """The training options that are equal in all trials."""

    budget: Budget | None
    recipe: str | None = None
    monitor: bool = False


@dataclass(frozen=True)
class Trial:
    """One model to train on `source` and to score on `source` and `targets`."""

    method: Method
    source: str
    targets: tuple[str, ...]
    seed: int
    shared_options: SharedOptions

    def __str__(self) -> str:
        targets = f" to {' and '.join(self.targets)}" if self.targets else ""
        return f"{self.method.name}, {self.source}{targets}, seed {self.seed}"

    def resolve_config(self, cache: PreprocessingCache, device: torch.device) -> RunConfig:
        """Return the configuration of this trial's run, planned for `device`."""
        options = TrainOptions(
            find_trainer(self.method.trainer),
            (self.source,),
            self.targets,
            budget=self.shared_options.budget,
            seed=self.seed,
            target_labels=self.method.target_labels,
            recipe=self.shared_options.recipe,
            settings=self.method.settings,
        )
        if self.shared_options.monitor:
            with suppress(DaunetError):  # a method that trains on every target label leaves no scan to monitor
                return resolve_run_config(replace(options, monitor=True), cache, device)
        return resolve_run_config(options, cache, device)


@dataclass(frozen=True)
class TrialResult:
    """The directory and the result of a finished run, or else the error message of a failed run."""

    directory: Path | None = None
    run_result: RunResult | None = None
    error: str | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls(directory, RunResult.load(directory / RESULT_FILE))


def select_labeled_cases(dataset: Dataset, domain: str, test: bool) -> list[Case]:
    """Return the labeled cases of `domain` in the test split or the training split."""
    return [case for case in dataset.select([domain], test=test) if case.label]


def select_pairs(dataset: Dataset, pair_specs: Sequence[str]) -> tuple[Pair, ...]:
    """Parse `pair_specs`, each "source:target". If there are none, return all pairs that can be trained and scored."""
    if pair_specs:
        pairs = tuple(dict.fromkeys(_parse_pair(dataset, spec) for spec in pair_specs))
        problems = [f"{pair}: {problem}" for pair in pairs if (problem := _find_pair_problem(dataset, pair))]
        raise_problems("Invalid --pairs", problems)
        return pairs
    all_pairs = map(Pair._make, permutations(dataset.domains, 2))
    valid_pairs = [pair for pair in all_pairs if not _find_pair_problem(dataset, pair)]
    if not valid_pairs:
        raise DaunetError(
            f"A benchmark needs labeled training scans of one domain and labeled test scans of another, which "
            f"{dataset.name} ({', '.join(dataset.domains)}) lacks. Add them with daunet_import --labels and --test."
        )
    default_pairs = [pair for pair in valid_pairs if set(pair) <= set(DEFAULT_DOMAINS.get(dataset.name, ()))]
    return tuple(default_pairs or valid_pairs)


def select_default_methods(dataset: Dataset, pairs: Sequence[Pair], target_labels: int | None) -> list[str]:
    """Return `DEFAULT_METHODS`, without the supervised ones if a target has no usable training labels."""
    if target_labels != 0 and all(select_labeled_cases(dataset, pair.target, test=False) for pair in pairs):
        return list(DEFAULT_METHODS)
    supervised = [name for name in DEFAULT_METHODS if find_trainer(name).reads_target == Access.LABELS]
    log.info("Skipping %s, which need labeled training scans of every target.", " and ".join(supervised))
    return [name for name in DEFAULT_METHODS if name not in supervised]


def parse_methods(
    specs: Sequence[MethodSpec], shared_settings: Mapping[str, Any], target_labels: int | None
) -> list[Method]:
    """Return the Baseline, followed by the methods of `specs`.

    Args:
        specs: Trainers. A name may be followed by `setting=value` and `target_labels=N`.
        shared_settings: Each applies to the methods that have this setting and do not set it.
        target_labels: The limit for the methods that set none.
    """
    shared_settings = {name.lower(): value for name, value in shared_settings.items()}
    methods = [_parse_method(BASELINE, shared_settings, target_labels)]
    for spec in specs:
        method = _parse_method(spec, shared_settings, target_labels)
        if method.name != BASELINE or find_trainer(method.trainer) is not find_trainer(BASELINE):
            methods.append(method)
    if duplicates := [name for name, count in Counter(method.name for method in methods).items() if count > 1]:
        raise DaunetError(f"Two methods are named {duplicates[0]}. List each once, and give classes different names.")
    setting_names = [name for method in methods for name in _list_setting_names(find_trainer(method.trainer))]
    for name in shared_settings:
        match_name("setting", name, dict.fromkeys(setting_names))
        if all(f" {name}=" in method.name for method in methods if name in method.settings):
            raise DaunetError(f"--set {name} cannot take effect: every method that has {name} sets its own value.")
    return methods


def build_trials(
    dataset: Dataset, methods: Sequence[Method], pairs: Sequence[Pair], seeds: Sequence[int], options: SharedOptions
) -> list[Trial]:
    """Return all trials, ordered by seed so that an interrupted benchmark has complete seeds."""
    return [
        Trial(method, source, targets, seed, options)
        for seed in dict.fromkeys(seeds)
        for method in methods
        for source, targets in _list_model_domains(dataset, method, pairs)
    ]


def split_trial_result(
    trial: Trial, trial_result: TrialResult, pairs: Sequence[Pair], results_directory: Path
) -> Iterator[BenchmarkResult]:
    """Yield a result for each domain that `trial` scores. A Baseline is also the upper bound for its own domain."""
    keys = [(trial.method.name, Pair(trial.source, domain)) for domain in (*trial.targets, trial.source)]
    if trial.method.name == BASELINE:
        keys += [(UPPER_BOUND, pair) for pair in pairs if pair.target == trial.source]
    directory, run_result = trial_result.directory, trial_result.run_result
    for method, pair in keys:
        if directory is None or run_result is None:
            yield BenchmarkResult(method=method, pair=pair, seed=trial.seed, error=trial_result.error)
        elif pair.target in run_result.scores:
            yield BenchmarkResult(
                method=method,
                pair=pair,
                seed=trial.seed,
                folder=directory.relative_to(results_directory),
                scores=run_result.scores[pair.target],
                adapted_to=trial.targets[0] if find_trainer(trial.method.trainer).reads_target else None,
                target_labels=run_result.labels_used.get(pair.target, 0),
                seconds=run_result.seconds,
            )


def _parse_pair(dataset: Dataset, spec: str) -> Pair:
    if spec.count(":") != 1:
        raise DaunetError(f"Expected a pair as source:target, got '{spec}'. Separate pairs with spaces.")
    return Pair(*(match_name(f"{dataset.name} domain", name.strip(), dataset.domains) for name in spec.split(":")))


def _find_pair_problem(dataset: Dataset, pair: Pair) -> str | None:
    if pair.source == pair.target:
        return "the source and the target must differ."
    if not select_labeled_cases(dataset, pair.source, test=False):
        return f"{pair.source} has no labeled training scans. Add some with daunet_import --labels."
    if not select_labeled_cases(dataset, pair.target, test=True):
        return f"{pair.target} has no labeled test scans. Add some with daunet_import --labels --test."
    return None


def _parse_method(spec: MethodSpec, shared_settings: Mapping[str, Any], target_labels: int | None) -> Method:
    assignments: list[str] = []
    if isinstance(spec, str):  # splitting only before NAME= preserves the spaces in a file path
        spec, *assignments = re.split(r"\s+(?=[\w-]+=)", spec.strip())
    trainer = find_trainer(spec)
    overrides = {key.lower().replace("-", "_"): value for key, value in (text.split("=", 1) for text in assignments)}
    name = " ".join([trainer.__name__, *(f"{key}={value}" for key, value in overrides.items())])
    label_limit = overrides.pop("target_labels", None)
    if label_limit is not None and not label_limit.isdecimal():
        raise DaunetError(f"In '{name}', expected a non-negative integer for target_labels, got '{label_limit}'.")
    settings = {key: value for key, value in shared_settings.items() if key in _list_setting_names(trainer)} | overrides
    parse_settings(trainer.Settings, {"epochs": 1} | settings)  # `patience` requires `epochs`, which a recipe may set
    return Method(name, spec, settings, target_labels if label_limit is None else int(label_limit))


def _list_setting_names(trainer: type[BaseTrainer]) -> list[str]:
    return [field.name.lower() for field in fields(trainer.Settings)]


def _list_model_domains(dataset: Dataset, method: Method, pairs: Sequence[Pair]) -> list[tuple[str, tuple[str, ...]]]:
    """Return (source, targets) for each model. A model that reads no target data serves all pairs of its source."""
    if find_trainer(method.trainer).reads_target:
        return [(pair.source, (pair.target,)) for pair in pairs]
    sources = [pair.source for pair in pairs]
    if method.name == BASELINE:  # the upper bounds
        sources += [pair.target for pair in pairs if select_labeled_cases(dataset, pair.target, test=False)]
    return [(name, tuple(pair.target for pair in pairs if pair.source == name)) for name in dict.fromkeys(sources)]
