"""Style statistics: for each class, the distribution of 3x3x3 voxel neighbourhoods, as sliced quantiles.

A neighbourhood captures local intensity, contrast, sharpness and noise, but no anatomy. A model file stores the
statistics of its training scans, so that `SourceFree` can fit a style transfer without those scans.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from daunet.datasets import IGNORE_INDEX
from daunet.planning.plan import Plan

SAMPLES_PER_SCAN = 1200  # for each class
MAX_SEARCH_VOXELS = 2_000_000  # per scan; a larger scan is subsampled with a constant stride
MIN_CLASS_VOXELS = 30  # among the searched voxels; a smaller class is skipped
NEAR_BACKGROUND = -1  # the index of an extra class: background near a structure, whatever the field of view
NEAR_BACKGROUND_SD = 3  # voxels
RANDOM_DIRECTIONS, PRINCIPAL_DIRECTIONS = 64, 4
QUANTILE_COUNT = 32
VARIANCE_EPSILON = 1e-3

# Images (channels, x, y, z), each with its true or predicted class indices (x, y, z).
SegmentedScans = Sequence[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class StyleStatistics:
    """For each class, the quantiles of its neighbourhoods projected on whitened directions."""

    classes: Tensor  # (classes,)
    directions: Tensor  # (classes, directions, values per neighbourhood)
    quantiles: Tensor  # (classes, directions, QUANTILE_COUNT)

    @classmethod
    def from_scans(cls, scans: SegmentedScans, plan: Plan) -> Self | None:
        """Return the statistics of `scans`, or None if every voxel is ignored."""
        samples = {
            index: patches.flatten(1).T for index, patches in sample_neighborhoods(scans, plan, radius=1).items()
        }
        if not samples:
            return None
        directions = [_compute_directions(values) for values in samples.values()]
        quantiles = [
            _compute_quantiles(basis @ values) for basis, values in zip(directions, samples.values(), strict=True)
        ]
        return cls(torch.tensor(list(samples)), torch.stack(directions), torch.stack(quantiles))

    def select_classes(self, classes: Iterable[int], device: torch.device) -> Self:
        """Return the statistics restricted to the class indices `classes`, on `device`."""
        selected = torch.isin(self.classes, torch.tensor(list(classes), dtype=torch.long))
        return type(self)(*(tensor[selected].to(device) for tensor in vars(self).values()))

    def compute_distances(self, patches: Tensor) -> Tensor:
        """Return the absolute quantile differences, the terms of the sliced Wasserstein distance.

        `patches` is (classes, samples, values per neighbourhood). The result has the shape of `quantiles`.
        """
        return (_compute_quantiles(self.directions @ patches.mT) - self.quantiles).abs()


def sample_neighborhoods(scans: SegmentedScans, plan: Plan, radius: int) -> dict[int, Tensor]:
    """Return, by class index, random neighbourhoods (samples, channels, *sides) with sides of 2 * radius + 1."""
    axes = np.array(plan.patch_size_3d) > 1
    offsets = np.meshgrid(*(range(-extent, extent + 1) for extent in radius * axes), indexing="ij")
    rng, samples = np.random.default_rng(0), defaultdict(list)
    for image, classes in scans:
        for index, centres in _sample_centres(np.asarray(classes), axes, rng).items():
            indices = [(centres[:, a, None, None, None] + offsets[a]).clip(0, classes.shape[a] - 1) for a in range(3)]
            patches = torch.from_numpy(image[(slice(None), *indices)]).float().transpose(0, 1)
            samples[index].append(patches if plan.slice_axis is None else patches.squeeze(2 + plan.slice_axis))
    return {index: torch.cat(patches) for index, patches in samples.items()}


def _sample_centres(classes: np.ndarray, axes: np.ndarray, rng: np.random.Generator) -> dict[int, np.ndarray]:
    """By class, random voxels (count, 3). The near background extends along the `axes` that are true."""
    step = classes.size // MAX_SEARCH_VOXELS | 1
    flat = classes.ravel()[::step]

    def sample_voxels(mask: np.ndarray, count: int) -> np.ndarray:
        return np.transpose(np.unravel_index(step * rng.choice(np.flatnonzero(mask), count), classes.shape))

    present = np.flatnonzero(np.bincount(flat)[:IGNORE_INDEX] >= MIN_CLASS_VOXELS)
    centres = {int(index): sample_voxels(flat == index, SAMPLES_PER_SCAN) for index in present}
    if centres.keys() - {0}:
        inside = sample_voxels((flat > 0) & (flat < IGNORE_INDEX), 30 * SAMPLES_PER_SCAN)
        near = rng.normal(inside, NEAR_BACKGROUND_SD * axes).round().astype(int).clip(0, np.subtract(classes.shape, 1))
        if len(outside := near[classes[tuple(near.T)] == 0]):
            centres[NEAR_BACKGROUND] = rng.choice(outside, SAMPLES_PER_SCAN)
    return centres


def _compute_directions(values: Tensor) -> Tensor:
    """Random and principal directions of samples (values, count), after scaling each principal axis to unit SD."""
    variances, axes = torch.linalg.eigh(values.cov())
    random_directions = F.normalize(
        torch.randn(RANDOM_DIRECTIONS, len(values), generator=torch.Generator().manual_seed(0))
    )
    whitening = axes / (variances.clamp(min=0) + VARIANCE_EPSILON).sqrt()
    return torch.cat([random_directions, torch.eye(len(values))[-PRINCIPAL_DIRECTIONS:]]) @ whitening.T


def _compute_quantiles(samples: Tensor) -> Tensor:
    """The mean of each of QUANTILE_COUNT equal parts of the sorted last axis."""
    count = samples.shape[-1] // QUANTILE_COUNT * QUANTILE_COUNT
    return samples[..., :count].sort().values.unflatten(-1, (QUANTILE_COUNT, -1)).mean(dim=-1)
