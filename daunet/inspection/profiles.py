"""Compact profiles of the training scans, and the accuracy of a domain classifier on them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from daunet.datasets import Case, Dataset
from daunet.errors import raise_problems
from daunet.imaging import Volume
from daunet.parallel import map_collecting_errors
from daunet.planning.plan import Normalization
from daunet.planning.planner import choose_normalization
from daunet.preprocessing.transforms import normalize_intensity

SAMPLED_VOXELS = 4096
MAX_THUMBNAIL_PIXELS = 160  # per side
ANISOTROPY_THRESHOLD = 1.5  # above this spacing ratio, the thumbnail is perpendicular to the coarsest axis
INTENSITY_QUANTILES = np.linspace(0.05, 0.95, 10)
GRADIENT_QUANTILES = (0.25, 0.5, 0.75, 0.95)
FOLD_COUNT = 5
MIN_SUBJECTS = 3  # for a domain to enter the classification


@dataclass(frozen=True)
class ChannelProfile:
    """One channel of a scan, reduced so that all scans of a dataset fit in memory."""

    raw: np.ndarray  # (SAMPLED_VOXELS,) intensities as stored
    normalized: np.ndarray  # the same voxels after normalization
    features: np.ndarray  # quantiles of the normalized intensity, and of its absolute finite difference per axis
    thumbnail: np.ndarray  # (x, y), the normalized middle slice
    thumbnail_spacing_mm: np.ndarray  # (2,)


@dataclass(frozen=True)
class ScanProfile:
    """A scan's geometry, in RAS axis order, and its channels."""

    case: Case
    spacing_mm: tuple[float, ...]
    field_of_view_mm: tuple[float, ...]
    orientation: str  # the axis codes of the file, such as "LPS"
    channels: tuple[ChannelProfile, ...]


DomainProfiles = Mapping[str, Sequence[ScanProfile]]


@dataclass(frozen=True)
class Separability:
    """The cross-validated result of the domain classifier."""

    subjects: dict[str, int]  # the subject count of each classified domain
    confusion: np.ndarray  # scan counts by (true domain, predicted domain)

    @property
    def accuracy(self) -> float:
        """The balanced accuracy: the mean of the domains' recalls."""
        return float(np.mean(self.confusion.diagonal() / self.confusion.sum(axis=1)))

    @property
    def chance(self) -> float:
        """The balanced accuracy of a random or constant classifier."""
        return 1 / len(self.subjects)

    @property
    def interval(self) -> tuple[float, float]:
        """An approximate 95% Wilson interval of `accuracy`. It counts subjects, whose scans are correlated."""
        effective_count = round(len(self.subjects) ** 2 / sum(1 / count for count in self.subjects.values()))
        low, high = binomtest(round(self.accuracy * effective_count), effective_count).proportion_ci(method="wilson")
        return low, high


def profile_domains(dataset: Dataset) -> DomainProfiles:
    """Profile the training scans of each domain that has any. No mask and no test scan is opened."""
    normalizations = [choose_normalization(modalities)[0] for modalities in dataset.modalities]

    def profile_scan(case: Case) -> ScanProfile:
        volumes = dataset.read_images(case)
        field_of_view_mm = tuple(np.multiply(volumes[0].shape, volumes[0].spacing).tolist())
        channels = tuple(map(_profile_channel, volumes, normalizations))
        return ScanProfile(case, volumes[0].spacing, field_of_view_mm, volumes[0].stored_orientation, channels)

    scans, problems = map_collecting_errors(profile_scan, dataset.select(dataset.domains, test=False), "Reading")
    raise_problems(f"Dataset {dataset.name} cannot be inspected", problems)
    scans_by_domain = {domain: [scan for scan in scans if scan.case.domain == domain] for domain in dataset.domains}
    return {domain: profiles for domain, profiles in scans_by_domain.items() if profiles}


def measure_separability(domains: DomainProfiles) -> Separability | None:
    """Cross-validate a logistic regression by subject. None unless two domains have `MIN_SUBJECTS` subjects."""
    subject_counts = {domain: len({scan.case.subject for scan in scans}) for domain, scans in domains.items()}
    subject_counts = {domain: count for domain, count in subject_counts.items() if count >= MIN_SUBJECTS}
    if len(subject_counts) < 2:
        return None
    scans = [scan for domain in subject_counts for scan in domains[domain]]
    features = np.array([np.concatenate([channel.features for channel in scan.channels]) for scan in scans])
    labels, subjects = [scan.case.domain for scan in scans], [scan.case.subject for scan in scans]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
    folds = StratifiedGroupKFold(min(FOLD_COUNT, *subject_counts.values()))
    predictions = cross_val_predict(classifier, features, labels, groups=subjects, cv=folds)
    return Separability(subject_counts, confusion_matrix(labels, predictions, labels=list(subject_counts)))


def _profile_channel(volume: Volume, normalization: Normalization) -> ChannelProfile:
    image = normalize_intensity(volume.array, normalization)
    indices = np.random.default_rng(0).integers(0, np.array(volume.shape)[:, None], (3, SAMPLED_VOXELS))
    sample = image[tuple(indices)]
    features = [np.quantile(sample, INTENSITY_QUANTILES)]
    for offset in np.eye(3, dtype=int):
        neighbors = np.maximum(indices - offset[:, None], 0)
        features.append(np.quantile(np.abs(sample - image[tuple(neighbors)]), GRADIENT_QUANTILES))
    thumbnail = _extract_thumbnail(image, volume.spacing)
    return ChannelProfile(volume.array[tuple(indices)], sample, np.concatenate(features), *thumbnail)


def _extract_thumbnail(image: np.ndarray, spacing_mm: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the subsampled middle slice and its spacing in mm."""
    coarsest_axis = int(np.argmax(spacing_mm)) if max(spacing_mm) > ANISOTROPY_THRESHOLD * min(spacing_mm) else 2
    axis = image.shape.index(1) if 1 in image.shape else coarsest_axis
    pixels = np.moveaxis(image, axis, 0)[image.shape[axis] // 2]
    stride = math.ceil(max(pixels.shape) / MAX_THUMBNAIL_PIXELS)
    return pixels[::stride, ::stride].astype(np.float16), stride * np.delete(spacing_mm, axis)
