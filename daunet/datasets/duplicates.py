"""Duplicate detection. Copies of one scan must not be in different splits.

An exact copy has the same voxel digest. Rounding, rescaling, clipping and casting change the digest, but all are
monotonic: they can make two voxels equal, and never reverse their order. A scan's *signature* therefore holds the ranks
of a fixed sample of its voxels, and two scans are near-copies if no two samples are in opposite order. Anatomy or noise
reverses thousands of pairs.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from daunet.datasets.dataset import Dataset

# Signatures are stored, so these three cannot change.
SAMPLE_COUNT = 256  # per channel; a rank fits in one byte
SAMPLE_EXTENT = 0.7  # the central fraction of each axis, since the periphery is often constant
_SAMPLE_STEP = np.array([0.8191725134, 0.6710436067, 0.5497004779])  # of the R3 low-discrepancy sequence

# Distinct sample values below which agreement proves nothing, as between two noiseless phantoms.
MIN_LEVELS_FINE, MIN_LEVELS_COARSE = 24, 4


def compute_signature(channels: Sequence[np.ndarray]) -> str:
    """Return a scan's signature, given each channel's `Volume.array`: its shape, then 342 characters per channel."""
    shape = channels[0].shape
    positions = 0.5 + SAMPLE_EXTENT * (np.arange(1, SAMPLE_COUNT + 1)[:, None] * _SAMPLE_STEP % 1 - 0.5)
    indices = tuple((positions * shape).astype(int).T)
    ranks = np.array([np.unique(channel[indices], return_inverse=True)[1] for channel in channels], np.uint8)
    return f"{'x'.join(map(str, (len(channels), *shape)))}:{base64.b64encode(ranks.tobytes()).decode()}"


def group_duplicates(scans: Sequence[tuple[str, str | None]]) -> list[str]:
    """Return a *duplicate key* for each (voxel digest, signature). Exactly the copies and near-copies share a key.

    The key is the digest of the group's first scan. A scan without a signature is matched by its digest alone.
    """
    ranks_by_shape: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for digest, signature in scans:
        if signature:
            shape, _, encoded = signature.partition(":")
            ranks = np.frombuffer(base64.b64decode(encoded), np.uint8).reshape(-1, SAMPLE_COUNT)
            if ranks.max() >= MIN_LEVELS_COARSE - 1:
                ranks_by_shape[shape][digest] = ranks
    links = []
    for ranks_by_digest in (group for group in ranks_by_shape.values() if len(group) > 1):
        digests, stack = list(ranks_by_digest), np.array(list(ranks_by_digest.values()), np.int16)
        links += [(digests[i], digests[j]) for i, j in _find_candidate_pairs(stack) if _is_near_copy(*stack[[i, j]])]
    keys = merge_linked_names((digest for digest, _ in scans), links)
    return [keys[digest] for digest, _ in scans]


def find_duplicate_scans(scans: Sequence[tuple[str, bool, str]]) -> list[str]:
    """Return a message for each test scan that duplicates a training scan, given each (name, test, duplicate key)."""
    training_names = {key: name for name, test, key in scans if not test}
    return [
        f"The test scan {name} and the training scan {training_names[key]} are the same scan. Remove one of them."
        for name, test, key in scans
        if test and key in training_names
    ]


def merge_duplicate_subjects(dataset: Dataset, duplicate_keys: Mapping[str, str]) -> Dataset:
    """Return `dataset` with one subject for duplicate training scans. `duplicate_keys` is keyed by case name."""
    scans = [(case.subject, duplicate_keys[case.name]) for case in dataset.cases if not case.test]
    subjects = merge_linked_names((subject for subject, _ in scans), link_duplicate_subjects(scans))
    cases = tuple(case if case.test else replace(case, subject=subjects[case.subject]) for case in dataset.cases)
    return replace(dataset, cases=cases)


def link_duplicate_subjects(scans: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return pairs of subjects that have a scan in common, given each scan's (subject, duplicate key)."""
    first_subjects: dict[str, str] = {}
    return [(first_subjects.setdefault(key, subject), subject) for subject, key in scans]


def merge_linked_names(names: Iterable[str], links: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return name -> the first name of its connected component, in the graph whose edges are `links`."""
    names = [*names, *(name for link in links for name in link)]
    if all(first == second for first, second in links):  # the usual case, which saves a slow import
        return dict(zip(names, names, strict=True))
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(names)
    for link in links:
        components.merge(*link)
    first_names: dict[str, str] = {}
    return {name: first_names.setdefault(components[name], name) for name in components}


def _find_candidate_pairs(ranks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs of scans in `ranks` (scan, channel, sample) that order no two consecutive samples oppositely.

    Sets of scans are bit masks. Each comparison about halves a scan's candidates, so it takes O(log n) mask operations.
    """
    signs = np.sign(np.diff(ranks)).reshape(len(ranks), -1)
    packed = {sign: np.packbits(-sign != signs.T, axis=1, bitorder="little") for sign in (-1, 1)}
    compatible = {sign: [int.from_bytes(row.tobytes(), "little") for row in rows] for sign, rows in packed.items()}
    for index, scan_signs in enumerate(signs):
        candidates = (1 << index) - 1
        for comparison, sign in enumerate(scan_signs.tolist()):
            if sign and not (candidates := candidates & compatible[sign][comparison]):
                break
        while candidates:
            other_index = candidates.bit_length() - 1
            candidates ^= 1 << other_index
            yield other_index, index


def _is_near_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two rank arrays (channel, sample) have enough levels and no two samples in opposite order."""
    sorted_second = np.take_along_axis(second, np.lexsort((second, first)), axis=1)
    return max(first.max(), second.max()) >= MIN_LEVELS_FINE - 1 and bool((np.diff(sorted_second) >= 0).all())
