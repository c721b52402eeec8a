"""Validation and cross-validation splits by subject, and the inference of subjects from case names.

Splits depend only on names, so they are the same on every machine and for any order of cases.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from daunet.datasets.dataset import Case, Dataset, Fold
from daunet.errors import DaunetError, format_truncated_list
from daunet.storage import hash_json

log = logging.getLogger(__name__)

DEFAULT_FOLD_COUNT = 5
MAX_VISITS = 10  # see `find_case_counters`

BIDS_SUBJECT = re.compile(r"(?i)^(sub-[a-z0-9]+?)(?:ses\d+)?(?:_|$)")  # some studies write sub-07Ses2
_DATE = r"(?:19|20)\d\d-?[01]\d-?[0-3]\d"
_VISIT_WORD = r"(?:visit|session|ses|time[-_]?point|follow[-_]?up|baseline|rescan|retest)"
# A number after the visit marker may identify the subject (adni_visit1_p01), unless it is that of a sequence or a run.
_NAME_END = rf"(?:[-_. ]+(?:t[12][a-z]*|(?:scan|run|frame|echo)-?\d+|[a-z]+|{_DATE}))*$"
_VISIT_SUFFIXES = (
    # These words mark a visit after any identifier. A subject has one baseline, so baseline_01 numbers subjects.
    rf"(.*?[^\W_])(?:[-_. ]+|(?<=\d))(?!baseline[-_. ]?\d\d?\d?(?!\d)){_VISIT_WORD}(?:[-_. ]\d\d?|\d+|[a-z])?",
    # These only after a numbered identifier, since liver_scan_01 and liver_scan_02 are two subjects.
    r"(.*?\d)(?:[-_. ]*(?:scan|run|frame|phase|study|exam|time|tp|fu|rep|repeat|week|month|year|fraction|fx)"
    r"[-_. ]?\d\d?|[-_. ]*(?:day[-_. ]?\d+|v\d\d?)|[-_. ]+(?:(?:t|m|mri?|ct|cbct|pet)\d\d?|(?:mr|pet)_d\d+"
    rf"|(?:pre|post)(?:op|rt|treatment)?|bl|fu|ed|es|repeat|{_DATE}))",
    r"(brats-[a-z]+-\d{5})-\d{3}",
)
_VISIT_PREFIX = re.compile(rf"(?i)(?<![^\W_])(?:{_VISIT_WORD}\d*|tp\d+)[-_. ]+(?=.*\d)")  # visit1_p1, baseline_001
_COUNTER_SUFFIX = re.compile(r"(?i)(?:scan|study|exam)[-_. ]?\d+$")
# The end of a prefix that denotes a group of subjects, as in site1_scan01.
_COHORT_NAME = re.compile(
    r"(?i)(?<![a-z])(?:(?:site|cent(?:er|re)|hospital|scanner|vendor|domain|dataset|task|cohort|batch|group)[-_. ]?\d*"
    r"|t[12]|ct|cbct|mri?|pet|image|img|scan|case|patient|subject|train|test)$"
)


def split_validation(cases: Sequence[Case], fraction: float) -> tuple[list[Case], list[Case]]:
    """Return (training, validation) cases. Validation has `fraction` of the subjects, but never the only one."""
    subjects = _get_subjects(cases)
    held_out = sample_names(subjects.values(), fraction, "validation")
    return [c for c in cases if subjects[c] not in held_out], [c for c in cases if subjects[c] in held_out]


def split_fold(dataset: Dataset, cases: Sequence[Case], index: int) -> tuple[list[Case], list[Case]]:
    """Return the (training, validation) cases of fold `index`: from splits_final.json if there is one, else of five.

    A case that the file does not list is assigned with its subject's listed cases. Subjects that it does not list,
    such as those added later, are distributed over the folds. No subject is in both results.
    """
    folds = dataset.folds or ()
    fold_count = len(folds) or DEFAULT_FOLD_COUNT
    if not 0 <= index < fold_count:
        raise DaunetError(f"There is no fold {index}. {dataset.name} has folds 0 to {fold_count - 1}.")
    subjects = _get_subjects(cases)
    listed_names = {name for listed_fold in folds for name in (*listed_fold.train, *listed_fold.val)}
    unlisted_cases = [case for case in cases if case.name not in listed_names]
    new_subjects = set(subjects.values()) - {subjects[case] for case in cases if case.name in listed_names}
    stride = fold_count if fold_count > 1 else DEFAULT_FOLD_COUNT
    held_out = set(shuffle_names(new_subjects, "fold")[index::stride])

    listed_fold = folds[index] if folds else Fold(train=(), val=())
    if overlap := sorted(set(listed_fold.train) & set(listed_fold.val)):
        overlap_list = format_truncated_list(overlap)
        raise DaunetError(f'Fold {index} of {dataset.splits_file} has {overlap_list} in both "train" and "val".')
    listed_train = [case for case in cases if case.name in listed_fold.train]
    listed_validation = [case for case in cases if case.name in listed_fold.val]
    held_out |= {subjects[case] for case in listed_validation}
    train = [case for case in unlisted_cases + listed_train if subjects[case] not in held_out]
    validation = [case for case in unlisted_cases if subjects[case] in held_out] + listed_validation

    if not (train and validation):
        origin = f"{dataset.splits_file}" if folds else f"{len(set(subjects.values()))} subjects"
        raise DaunetError(
            f"Fold {index} of {fold_count}, from {origin}, has {len(train)} training and {len(validation)} validation "
            "cases; expected at least 1 of each. Choose another fold, or train without --fold."
        )
    if folds:
        listed_domains = {case.domain for case in cases if case.name in listed_names}
        skipped_names = sorted(listed_names - {case.name for case in cases})
        differences = {
            "lists cases that are not labelled training cases of this run, which are skipped": skipped_names,
            "omits cases, which were assigned to the folds by subject": [
                case.name for case in unlisted_cases if case.domain in listed_domains or not listed_domains
            ],
            f"trains fold {index} on copies or other visits of its validation cases, which are excluded": [
                case.name for case in listed_train if subjects[case] in held_out
            ],
        }
        for difference, names in differences.items():
            if names:
                log.warning("%s %s (%d): %s", dataset.splits_file, difference, len(names), format_truncated_list(names))
    return train, validation


def shuffle_names(names: Iterable[str], purpose: str) -> list[str]:
    """Return the distinct `names` in a deterministic pseudo-random order. `purpose` seeds the order."""
    return sorted(set(names), key=lambda name: hash_json(purpose, name))


def sample_names(names: Iterable[str], fraction: float, purpose: str) -> set[str]:
    """Return the first `fraction` of `shuffle_names`: at least one unless `fraction` is 0, but never all."""
    order = shuffle_names(names, purpose)
    count = max(1, round(fraction * len(order))) if fraction else 0
    return set(order[: min(count, len(order) - 1)])


def infer_subject(case_name: str) -> str:
    """Return the part of `case_name` that identifies the subject, or the whole name if it has no visit marker.

    >>> [infer_subject(name) for name in ("p1_visit2", "sub-01_ses-b_T1w", "patient007_frame12", "liver_12")]
    ['p1', 'sub-01', 'patient007', 'liver_12']
    """
    if match := BIDS_SUBJECT.match(case_name):
        return match[1]
    matches = filter(None, (re.match(pattern + _NAME_END, case_name, re.IGNORECASE) for pattern in _VISIT_SUFFIXES))
    prefixes = [match[1] for match in matches if not _COHORT_NAME.search(match[1])]
    return min(prefixes, key=len) if prefixes else _VISIT_PREFIX.sub("", case_name)


def find_case_counters(cases: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the (domain, name) pairs whose apparent visit marker numbers subjects, as in kits19_scan01.

    That is assumed if `infer_subject` would give one subject either a whole domain of more than 2 cases, or more than
    MAX_VISITS cases. The limit does not apply if 3 subjects have several cases, as with radiotherapy fractions, unless
    the marker is scan, study or exam. BIDS names are never counters.
    """
    subjects = {case: infer_subject(case[1]) for case in cases}
    case_counts = defaultdict[str, Counter[str]](Counter)
    for (domain, _), subject in subjects.items():
        case_counts[domain][subject] += 1
    longitudinal_domains = {d for d, counts in case_counts.items() if sum(n > 1 for n in counts.values()) >= 3}
    return {
        (domain, name)
        for (domain, name), subject in subjects.items()
        if case_counts[domain][subject] > (2 if len(case_counts[domain]) == 1 else MAX_VISITS)
        and (domain not in longitudinal_domains or _COUNTER_SUFFIX.search(name))
        and not BIDS_SUBJECT.match(name)
    }


def group_visits(cases: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Return (domain, name) -> subject: `infer_subject` if several names have that subject, else the name."""
    names = {case: case[1] for case in cases}
    subjects = {case: infer_subject(names[case]) for case in names.keys() - find_case_counters(names)}
    name_counts = Counter({name: subject for (_, name), subject in subjects.items()}.values())
    return names | {case: subject for case, subject in subjects.items() if name_counts[subject] > 1}


def _get_subjects(cases: Sequence[Case]) -> dict[Case, str]:
    """Datasets imported by daunet 0.1 store each visit as a subject of its own."""
    subjects = group_visits((case.domain, case.subject) for case in cases if not case.is_subject_final)
    merged = {name: subject for (_, name), subject in subjects.items() if subject != name}  # across domains
    return {case: merged.get(case.subject, case.subject) for case in cases}
