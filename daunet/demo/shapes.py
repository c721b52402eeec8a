"""Shapes as signed distance fields in mm, positive inside, and their rasterization.

`np.maximum` is the union of shapes, `np.minimum` their intersection, and subtracting a thickness is an erosion.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from daunet.imaging import Volume

Points = tuple[np.ndarray, ...]  # x, y and z in mm, which broadcast to the grid's shape
Layers = list[tuple[np.ndarray, str]]  # (signed distance, tissue), each drawn over the previous ones


@dataclass(frozen=True)
class Grid:
    """A voxel grid in RAS axis order, centered on the origin."""

    shape: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]

    def get_points(self) -> Points:
        """Return the coordinates of the voxel centers."""
        indices = [np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in self.shape]
        return np.ix_(*(index * spacing for index, spacing in zip(indices, self.spacing_mm, strict=True)))

    def to_volume(self, array: np.ndarray) -> Volume:
        """Attach this grid's affine to `array`."""
        affine = np.diag([*self.spacing_mm, 1.0])
        affine[:3, 3] = [axis.min() for axis in self.get_points()]
        return Volume(array, affine)

    def sample_field(self, rng: np.random.Generator, scale_mm: float) -> np.ndarray:
        """Sample a smooth field of mean 0 and variance 1, from Gaussian kernels of width and spacing `scale_mm`."""
        bases = []
        for axis in self.get_points():
            centers = np.arange(axis.min() - scale_mm, axis.max() + 2 * scale_mm, scale_mm)
            weights = np.exp(-(((axis.reshape(-1, 1) - centers) / scale_mm) ** 2))
            bases.append((weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32))
        field = rng.standard_normal([weights.shape[1] for weights in bases], np.float32)
        for weights in bases:
            field = np.tensordot(field, weights, axes=(0, 1))
        return field

    def warp_points(self, rng: np.random.Generator, shift_mm: float, scale_mm: float) -> Points:
        """Return the voxel centers plus a smooth random displacement with a standard deviation of `shift_mm`."""
        return tuple(axis + shift_mm * self.sample_field(rng, scale_mm) for axis in self.get_points())


def make_ellipsoid(points: Points, center_mm: ArrayLike, radii_mm: ArrayLike) -> np.ndarray:
    """Return the first-order signed distance to an ellipsoid. Its sign is exact, and it is accurate near 0."""
    center, radii = np.asarray(center_mm, np.float32), np.asarray(radii_mm, np.float32)
    squares = [np.square((axis - mid) / radius) for axis, mid, radius in zip(points, center, radii, strict=True)]
    level = np.sqrt(sum(squares)) + 1e-6
    slope = np.sqrt(sum(square / radius**2 for square, radius in zip(squares, radii, strict=True))) / level
    return np.asarray((1 - level) / np.maximum(slope, 1 / radii.max()))


def render_image(layers: Layers, values: Mapping[str, float], background: ArrayLike, edge_mm: float) -> np.ndarray:
    """Composite `layers` with the intensity `values` of their tissues, and partial volume over a width of `edge_mm`."""
    image = np.full(layers[0][0].shape, background, np.float32)
    for distance, tissue in layers:
        image += np.clip(distance / edge_mm + 0.5, 0, 1) * (values[tissue] - image)
    return image


def render_mask(layers: Layers, labels: Mapping[str, int]) -> np.ndarray:
    """Composite `layers` into a uint8 mask. A tissue that is not in `labels` gets the value 0."""
    mask = np.zeros(layers[0][0].shape, np.uint8)
    for distance, tissue in layers:
        mask[distance > 0] = labels.get(tissue, 0)
    return mask
