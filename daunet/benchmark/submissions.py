"""Submissions: externally predicted masks of the test scans, validated, scored and stored in the workspace."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from daunet.benchmark.grid import select_labeled_cases
from daunet.benchmark.records import BASELINE, UPPER_BOUND, BenchmarkResult, Pair
from daunet.datasets import Case, Dataset
from daunet.datasets.dataset_json import sanitize_name
from daunet.datasets.labels import find_unique_values, format_undeclared_values
from daunet.errors import DaunetError, format_truncated_list, raise_problems
from daunet.evaluation import Metrics, Scores
from daunet.imaging import align_to_reference, read_mask
from daunet.imaging.matching import list_mask_files, pair_masks_with_scans
from daunet.output_manifest import OutputManifest
from daunet.parallel import map_collecting_errors
from daunet.preprocessing.cache import PreprocessingCache
from daunet.runs.scoring import open_predictions, save_and_score
from daunet.storage import Record, hash_json

log = logging.getLogger(__name__)

SUBMISSION_FILE = "submission.json"


class Submission(Record):
    """The contents of submission.json. The fields are those of `Benchmark`."""

    format_version: Literal[1] = 1
    cells: tuple[BenchmarkResult, ...]
    references: dict[str, str]


def add_submission(
    method: str,
    mask_directory: Path,
    pairs: Sequence[Pair],
    cache: PreprocessingCache,
    target_labels: int | None,
    trained_methods: Sequence[str],
) -> None:
    """Score and store the masks, replacing an earlier submission named `method`. If any is invalid, store none.

    Args:
        mask_directory: One mask per labeled test scan of the targets, or a subdirectory of those per source.
        target_labels: The number of target labels that the method used, if stated.
        trained_methods: Names that `method` must not have.
    """
    if not method or method.casefold() in map(str.casefold, [BASELINE, UPPER_BOUND, *trained_methods]):
        raise DaunetError(f"A submission cannot be named '{method}'. Choose a name that no trained method has.")
    mask_paths = _find_masks(mask_directory, pairs, cache.dataset)
    directory = _get_submissions_directory(cache) / f"{sanitize_name(method)}_{hash_json(method)[:8]}"
    staging_directory = directory.with_name(f".partial.{directory.name}")
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    try:
        results, problems = [], []
        for pair in pairs:
            scores, mask_problems = _score_masks(mask_paths[pair], cache.dataset, staging_directory.joinpath(*pair))
            pair_path = directory.joinpath(*pair).relative_to(cache.workspace.results)
            results.append(
                BenchmarkResult(method=method, pair=pair, folder=pair_path, scores=scores, target_labels=target_labels)
            )
            problems += mask_problems
        raise_problems(f"The submission {method} has invalid masks", list(dict.fromkeys(problems)))
        submission = Submission(cells=tuple(results), references=hash_test_data(cache, pairs))
        submission.save(staging_directory / SUBMISSION_FILE)
        _commit_submission(staging_directory, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    log.info("Scored the submission %s and stored it in %s.", method, directory)


def load_submitted_results(
    cache: PreprocessingCache, pairs: Sequence[Pair], trained_methods: Sequence[str]
) -> Iterator[BenchmarkResult]:
    """Yield the results of each stored submission that covers all `pairs` on the current test data."""
    for path in sorted(_get_submissions_directory(cache).glob(f"[!.]*/{SUBMISSION_FILE}")):
        submission = Submission.load(path)
        results, method = [result for result in submission.cells if result.pair in pairs], submission.cells[0].method
        if len(results) < len(pairs) or not hash_test_data(cache, pairs).items() <= submission.references.items():
            log.warning("Skipping the submission %s, which covers other pairs or test scans. Submit it again.", method)
        elif method in trained_methods:
            log.warning("Skipping the submission %s, because a trained method has the same name.", method)
        else:
            yield from results


def hash_test_data(cache: PreprocessingCache, pairs: Sequence[Pair]) -> dict[str, str]:
    """Return a digest of the labeled test scans and their masks for each target of `pairs`."""
    digests = {name: (case.image_digest, case.label_digest) for name, case in cache.fingerprint.cases.items()}
    test_cases = {target: select_labeled_cases(cache.dataset, target, test=True) for _, target in pairs}
    return {name: hash_json([(case.name, digests[case.name]) for case in cases]) for name, cases in test_cases.items()}


def _get_submissions_directory(cache: PreprocessingCache) -> Path:
    return cache.workspace.results / cache.dataset.name / "submissions"


def _find_masks(mask_directory: Path, pairs: Sequence[Pair], dataset: Dataset) -> dict[Pair, dict[Case, Path]]:
    """Find each pair's masks in the subdirectory named after its source, if any source has one, or else at the top."""
    if not mask_directory.is_dir():
        raise DaunetError(f"Expected a directory of submitted masks, but {mask_directory} is not a directory.")
    subdirectories = {path.name.casefold(): path for path in mask_directory.iterdir() if path.is_dir()}
    is_split_by_source = any(pair.source.casefold() in subdirectories for pair in pairs)
    mask_paths, problems = {}, []
    for pair in pairs:
        directory = mask_directory
        if is_split_by_source:
            directory = subdirectories.get(pair.source.casefold(), mask_directory / pair.source)
        paths = list_mask_files(directory) if directory.is_dir() else []
        matches = pair_masks_with_scans([case.name for case in dataset.cases], paths)
        cases = select_labeled_cases(dataset, pair.target, test=True)
        if missing_names := [case.name for case in cases if case.name not in matches]:
            problems.append(f"{directory} has no mask for these scans of {pair.target}: {', '.join(missing_names)}")
        for case in cases:
            if len(matches.get(case.name, ())) > 1:
                problems.append(f"{case.name} has several masks. Keep one: {format_truncated_list(matches[case.name])}")
        mask_paths[pair] = {case: matches[case.name][0] for case in cases if case.name in matches}
    raise_problems("A submission needs exactly one mask per test scan", list(dict.fromkeys(problems)))
    return mask_paths


def _score_masks(mask_paths: dict[Case, Path], dataset: Dataset, output_directory: Path) -> tuple[Scores, list[str]]:
    """Copy the masks to `output_directory`. Return the scores of the valid ones and the errors of the others."""
    manifest = open_predictions(output_directory)

    def score_mask(case: Case) -> tuple[str, dict[str, Metrics]]:
        scan, path, label_values = dataset.read_images(case)[0], mask_paths[case], dataset.labels.values
        mask = align_to_reference(read_mask(path), scan, path)
        if not set(find_unique_values(mask)) <= set(label_values):
            raise DaunetError(format_undeclared_values(mask, label_values, path))
        mask = mask.astype(np.result_type(mask, *map(np.min_scalar_type, label_values)))
        return case.name, save_and_score(mask, dataset, case, scan, manifest)

    case_scores, problems = map_collecting_errors(score_mask, list(mask_paths), "Scoring")
    return Scores(cases=dict(case_scores)), problems


def _commit_submission(staging_directory: Path, directory: Path) -> None:
    """Move the staged files into `directory`, the scores last. Then delete the earlier submission's other masks."""
    scores_path = directory / SUBMISSION_FILE
    manifest: OutputManifest = OutputManifest(
        directory, lambda _: scores_path.exists() and not manifest.has_record(scores_path)
    )
    names = [path.relative_to(staging_directory) for path in staging_directory.rglob("*.nii.gz")]
    names.append(Path(SUBMISSION_FILE))
    paths = [directory / name for name in names]
    manifest.check(paths)
    for name in names:
        manifest.commit(staging_directory / name, directory / name)
    for path in set(manifest.list_files()) - set(paths):
        manifest.remove(path)
