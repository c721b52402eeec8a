import numpy as np
import pytest

from daunet.datasets.duplicates import compute_signature, group_duplicates

RADIUS = np.linalg.norm(np.moveaxis(np.indices((20, 24, 18)), 0, -1) - 10, axis=-1)


def make_scan(seed, noise=10.0):
    return (200 * (RADIUS < 7) + np.random.default_rng(seed).normal(100, noise, RADIUS.shape)).astype(np.float32)


def group_scans(*scans):
    return group_duplicates([(str(index), compute_signature(channels)) for index, channels in enumerate(scans)])


@pytest.mark.parametrize(
    "transform",
    [
        np.round,
        lambda scan: (scan - scan.mean()) / scan.std(),
        lambda scan: (scan / scan.max() * 255).astype(np.uint8),
        lambda scan: np.asfortranarray(scan, np.float16),
        lambda scan: scan.clip(95, 305),
    ],
)
def test_near_copy_joins_its_original(transform):
    assert group_scans([make_scan(0)], [make_scan(1)], [transform(make_scan(0))]) == ["0", "1", "0"]


@pytest.mark.parametrize("noise", [0.01, 10])
def test_scans_that_differ_only_in_noise_are_distinct(noise):
    assert len(set(group_scans(*([make_scan(seed, noise)] for seed in range(200))))) == 200


def test_nested_noiseless_phantoms_are_distinct():
    assert group_scans([RADIUS < 5], [RADIUS < 7]) == ["0", "1"]


def test_one_shared_channel_is_not_a_duplicate():
    assert group_scans([RADIUS, make_scan(0)], [RADIUS, make_scan(1)]) == ["0", "1"]


def test_scan_without_signature_is_matched_by_digest():
    signature = compute_signature([make_scan(0)])
    assert group_duplicates([("a", None), ("b", signature), ("a", signature), ("c", None)]) == ["a", "a", "a", "c"]
