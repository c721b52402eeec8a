"""T1-weighted head phantoms on simulated MR scanners."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from daunet.demo.shapes import Grid, Layers, Points, make_ellipsoid, render_image, render_mask
from daunet.errors import match_name
from daunet.imaging import Volume

GRID = Grid((64, 72, 64), (2.75, 2.75, 2.75))
LABELS = {"csf": 1, "gray": 2, "white": 3}
FWHM_PER_SIGMA = 2.355


@dataclass(frozen=True)
class Scanner:
    """The contrast and the artifacts of a simulated MR scanner."""

    signal: Mapping[str, float]  # of each tissue, relative to white matter's
    bias: float  # standard deviation of the logarithm of the bias field
    noise: float  # standard deviation, relative to white matter's signal
    slice_mm: float  # axial slice thickness; the image is interpolated to the grid
    scale: float  # the stored value of white matter
    void_noise: float = 0.0  # extra noise in air and bone

    def acquire_image(self, anatomy: Layers, grid: Grid, rng: np.random.Generator) -> np.ndarray:
        """Return the float32 magnitude image of `anatomy` on `grid`."""
        voxel_mm = grid.spacing_mm[2]
        signal = {tissue: value * rng.normal(1, 0.02) for tissue, value in self.signal.items()}
        image = render_image(anatomy, signal, signal["air"], voxel_mm)
        if self.slice_mm > voxel_mm:
            sigma_mm = np.sqrt(self.slice_mm**2 - voxel_mm**2) / FWHM_PER_SIGMA
            image = ndimage.gaussian_filter1d(image, sigma_mm / voxel_mm, axis=2)
        image *= np.exp(self.bias * grid.sample_field(rng, scale_mm=90))
        void = render_image(anatomy, {tissue: tissue == "bone" for tissue in signal}, 1, voxel_mm)
        real, imaginary = rng.standard_normal((2, *grid.shape), np.float32)
        # The magnitude of a complex signal, which makes the noise Rician.
        image = np.hypot(image + (self.noise + self.void_noise * void) * real, self.noise * imaginary)
        return image * (self.scale * rng.uniform(0.85, 1.15))


SCANNERS = {
    # 3 T, with high T1 contrast.
    "standard": Scanner(
        {"air": 0, "scalp": 1.15, "muscle": 0.55, "bone": 0.1, "csf": 0.2, "gray": 0.62, "white": 1},
        bias=0.04, noise=0.025, slice_mm=2.75, scale=800,
    ),
    # Low field strength: less contrast, more noise, thick slices and a strong bias field.
    "lowfield": Scanner(
        {"air": 0, "scalp": 1.5, "muscle": 0.7, "bone": 0.14, "csf": 0.34, "gray": 0.75, "white": 1},
        bias=0.13, noise=0.05, slice_mm=5, scale=150,
    ),
    # The ratio of two images, like MP2RAGE: the bias field cancels, and air and bone are mid-gray noise.
    "ratio": Scanner(
        {"air": 0.7, "scalp": 1.05, "muscle": 0.8, "bone": 0.7, "csf": 0.56, "gray": 0.84, "white": 1},
        bias=0.015, noise=0.03, slice_mm=2.75, scale=3000, void_noise=0.22,
    ),
}  # fmt: skip


def generate_head_phantom(seed: int, scanner: str) -> tuple[Volume, Volume]:
    """Return the image of a head on `scanner`, a key of `SCANNERS`, and its mask: 1 CSF, 2 gray and 3 white matter.

    The anatomy depends only on `seed`, so different subjects need different seeds.
    """
    rng = np.random.default_rng(seed)
    anatomy = _generate_anatomy(rng)
    image = SCANNERS[match_name("simulated scanner", scanner, SCANNERS)].acquire_image(anatomy, GRID, rng)
    return GRID.to_volume(image), GRID.to_volume(render_mask(anatomy, LABELS))


def _generate_anatomy(rng: np.random.Generator) -> Layers:
    """Return the tissue layers from the outside in."""
    x, y, z = points = _sample_pose(rng)
    cerebrum = make_ellipsoid(points, (0, 0, 8), (66, 79, 60))
    vault = np.maximum(cerebrum, make_ellipsoid(points, (0, -26, -26), (48, 42, 34)))
    skull = vault + rng.uniform(4.5, 7)
    face = make_ellipsoid(points, (0, 36, -50), (48, 44, 52))
    neck = make_ellipsoid(points, (0, -12, -90), (46, 48, 80))
    skin = np.maximum.reduce([skull + rng.uniform(4, 6.5), face, neck])

    atrophy = rng.uniform(0, 1)
    fissure = np.hypot(x, np.maximum(20 - z, 0))
    sulci = np.hypot(_sample_sulcus_distance(points, rng), np.maximum(vault - rng.uniform(19, 25), 0))
    brain = np.minimum(vault - (2.5 + 2 * atrophy), np.minimum(sulci, fissure) - (0.7 + 0.7 * atrophy))

    mirrored = np.abs(x), y, z
    nuclei = make_ellipsoid(mirrored, (17, 4, -6), np.array([10, 19, 10]) * rng.uniform(0.85, 1.15, 3))
    arched = np.abs(x) - y**2 / 150, y, z + y**2 / 90
    ventricles = make_ellipsoid(arched, (9, -3, 14), np.array([5.5, 30, 6]) + 3.5 * atrophy)
    return [
        (skin, "scalp"),
        (skin - 6 + 3 * GRID.sample_field(rng, scale_mm=9), "muscle"),
        (skull, "bone"),
        (vault, "csf"),
        (brain, "gray"),
        (brain - rng.uniform(3.8, 4.8), "white"),
        (nuclei, "gray"),
        (ventricles, "csf"),
    ]


def _sample_pose(rng: np.random.Generator) -> Points:
    """Return the grid's points in the frame of a head of random scale, rotation and translation."""
    matrix = Rotation.from_rotvec(rng.normal(0, [6, 3, 3]), degrees=True).as_matrix() / rng.uniform(0.9, 1.03, (3, 1))
    warped = np.stack(GRID.warp_points(rng, shift_mm=1.5, scale_mm=45))
    translation = rng.uniform(-2, 2, (3, 1, 1, 1)).astype(np.float32)
    return tuple(np.tensordot(matrix.astype(np.float32), warped, 1) + translation)


def _sample_sulcus_distance(points: Points, rng: np.random.Generator, wave_count: int = 20) -> np.ndarray:
    """Return the distance in mm to random radial surfaces, which model the sulci.

    The surfaces are the zero level set of a sum of plane waves with one wavelength and random directions. The waves are
    evaluated on the unit sphere, so the level set is constant along each ray from the head's center.
    """
    directions = np.stack(points) / (np.linalg.norm(points, axis=0) + 1e-6)
    field = np.zeros(GRID.shape, np.float32)
    for vector in rng.standard_normal((wave_count, 3), np.float32):
        wave = 11.5 * vector / np.linalg.norm(vector)
        field += np.cos(np.tensordot(wave, directions, 1) + rng.uniform(0, 2 * np.pi))
    return np.abs(field) / (np.linalg.norm(np.gradient(field, *GRID.spacing_mm), axis=0) + 1e-6)
