"""Male pelvis phantoms in CT and in simulated cone-beam CT."""

import numpy as np
from scipy import ndimage
from skimage.transform import iradon, radon

from daunet.demo.shapes import Grid, Layers, Points, make_ellipsoid, render_image, render_mask
from daunet.errors import match_name
from daunet.imaging import Volume

GRID = Grid((64, 64, 48), (3.0, 3.0, 4.0))
# X-rays cross the whole body, so its grid is wider than the field of view.
BODY_GRID = Grid((96, 96, 48), GRID.spacing_mm)
IMAGE_REGION = np.s_[16:80, 16:80]
MAX_SHIFT_MM = (4, 7, 14)

LABELS = {"bladder": 1, "urine": 1, "rectum": 2, "rectal gas": 2, "prostate": 3}
HU = {
    "fat": -100, "muscle": 50, "bone": 800, "marrow": 220, "bowel": 25, "bowel gas": -850,
    "bladder": 35, "urine": 8, "rectum": 30, "rectal gas": -850, "prostate": 42,
}  # fmt: skip
CT_NOISE_HU = 9

WATER_PER_MM = 0.02  # attenuation at about 60 keV
VIEW_COUNT = 30  # undersampled, which causes streak artifacts
PHOTON_COUNT = 1.5e5  # reaching one detector pixel through air, in one view
SCATTER_SPREAD_MM = 60
BEAM_HARDENING = 0.012  # beam hardening: the relative loss of attenuation per unit line integral


def generate_pelvis_phantom(seed: int, modality: str) -> tuple[Volume, Volume]:
    """Return a pelvis in "CT" (HU) or "CBCT" (uncalibrated), and its mask: 1 bladder, 2 rectum, 3 prostate.

    The anatomy depends only on `seed`, so different subjects need different seeds.
    """
    rng = np.random.default_rng(seed)
    warped = BODY_GRID.warp_points(rng, shift_mm=2.5, scale_mm=45)
    axes = zip(warped, MAX_SHIFT_MM, strict=True)
    points = tuple(axis * rng.uniform(1, 1.08) + rng.uniform(-shift, shift) for axis, shift in axes)
    body = _generate_body(points, rng)
    organs = _generate_organs(tuple(axis[IMAGE_REGION] for axis in points), rng)

    hu = render_image(body, HU, -1000, GRID.spacing_mm[0])
    hu[IMAGE_REGION] = render_image(organs, HU, hu[IMAGE_REGION], GRID.spacing_mm[0])
    if match_name("simulated modality", modality, ["CT", "CBCT"]) == "CT":
        image = hu[IMAGE_REGION] + CT_NOISE_HU * rng.standard_normal(GRID.shape, np.float32)
    else:
        image = simulate_cone_beam_scan(hu, GRID.spacing_mm[0], GRID.shape[0], rng)
    return GRID.to_volume(image), GRID.to_volume(render_mask(organs, LABELS))


def simulate_cone_beam_scan(hu: np.ndarray, pixel_mm: float, size: int, rng: np.random.Generator) -> np.ndarray:
    """Project `hu` of shape (n, n, slices), and reconstruct its central (size, size, slices) in uncalibrated values.

    Only the circle inscribed in each slice is scanned. Rays are parallel within a slice: the cone angle is ignored.
    """
    angles = np.linspace(0, 180, VIEW_COUNT, endpoint=False) + rng.uniform(0, 180 / VIEW_COUNT)
    attenuation = np.maximum(1 + hu / 1000, 0) * (WATER_PER_MM * pixel_mm)
    x, y = np.indices(hu.shape[:2]) - len(hu) // 2
    attenuation[np.hypot(x, y) >= len(hu) // 2] = 0
    ideal = np.stack([radon(plane, angles) for plane in np.moveaxis(attenuation, 2, 0)])
    measured = _simulate_detector(ideal, pixel_mm, rng)
    planes = [iradon(sinogram, angles, output_size=size, circle=False, filter_name="cosine") for sinogram in measured]
    relative_to_water = np.stack(planes, axis=2) / (WATER_PER_MM * pixel_mm)
    return (relative_to_water * rng.uniform(800, 1200) + rng.uniform(-100, 100)).astype(np.float32)


def _simulate_detector(line_integrals: np.ndarray, pixel_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return `line_integrals` of shape (slice, detector pixel, view) as a flat-panel detector measures them.

    Beam hardening and scatter both reduce long line integrals, which causes the cupping artifact.
    """
    primary = np.exp(-line_integrals * (1 - BEAM_HARDENING * line_integrals))
    # Scatter is proportional to both the interaction probability and the transmission.
    scattered = (primary * line_integrals).mean(axis=0)
    scatter = rng.uniform(0.04, 0.08) * ndimage.gaussian_filter1d(scattered, SCATTER_SPREAD_MM / pixel_mm, axis=0)
    photons = PHOTON_COUNT * rng.uniform(0.7, 1.3)
    counts = rng.poisson(photons * (primary + scatter))
    return -np.log(np.maximum(counts, 1) / photons)


def _generate_body(points: Points, rng: np.random.Generator) -> Layers:
    """Return the layers of the body wall and the bones, around a cavity of fat."""
    x, y, z = points
    mirrored = np.abs(x), y, z
    skin = make_ellipsoid(points, (0, 0, 0), (rng.uniform(128, 136), rng.uniform(92, 104), 600))
    cavity = make_ellipsoid(points, (0, 2, 35), (60, 72, 115))
    bones = np.maximum.reduce([
        make_ellipsoid(mirrored, (84, 8, -14), (21, 21, 21)),  # femoral heads
        make_ellipsoid(mirrored, (101, 2, -70), (13, 14, 55)),  # femoral shafts
        make_ellipsoid((np.abs(x) - 0.25 * z, y, z), (64, -8, 52), (10, 40, 55)),  # ilia
        make_ellipsoid(mirrored, (56, -26, -55), (11, 15, 32)),  # ischia
        make_ellipsoid((np.abs(x), y + x**2 / 150, z), (27, 58, -36), (27, 8, 14)),  # pubic bones
        make_ellipsoid((x, y - (z - 25) ** 2 / 260, z), (0, -74, 52), (30, 10, 58)),  # sacrum
    ])  # fmt: skip
    muscle = np.minimum(skin - rng.uniform(8, 20), -cavity)
    return [(skin, "fat"), (muscle, "muscle"), (bones, "bone"), (bones - 3.5, "marrow")]


def _generate_organs(points: Points, rng: np.random.Generator) -> Layers:
    """Return the layers of bowel, rectum, bladder and prostate. Organ filling varies most between subjects."""
    x, y, z = points
    gas = 7 * (GRID.sample_field(rng, scale_mm=14) - rng.uniform(0.3, 1.2))
    surface_noise = 1.2 * GRID.sample_field(rng, scale_mm=16)

    prostate_radii = np.array([22, 17, 19]) * rng.uniform(0.8, 1.2) * rng.uniform(0.92, 1.08, 3)
    prostate = make_ellipsoid(points, (0, 10, -38), prostate_radii)
    bladder_radii = np.array([37, 33, 29]) * rng.uniform(0.7, 1.25) * rng.uniform(0.88, 1.12, 3)
    bladder_center = 0, rng.uniform(18, 26), -44 + prostate_radii[2] + bladder_radii[2]
    bladder = make_ellipsoid(points, bladder_center, bladder_radii) + surface_noise

    radius = rng.uniform(12, 19)
    curved = x - rng.normal(0, 0.06) * z, y - (z - 5) ** 2 / 260, z
    rectum = make_ellipsoid(curved, (0, -19 - radius - 6, -15), (1.15 * radius, radius, 62)) - surface_noise
    abdomen = np.minimum(make_ellipsoid(points, (0, 8, 75), (54, 58, 60)), -2 - np.maximum(bladder, rectum))
    bowel = np.minimum(abdomen, 9 * GRID.sample_field(rng, scale_mm=13))
    return [
        (bowel, "bowel"),
        (np.minimum(bowel - 3, gas), "bowel gas"),
        (rectum, "rectum"),
        (np.minimum(rectum - 4, gas), "rectal gas"),
        (bladder, "bladder"),
        (bladder - 3.5, "urine"),
        (prostate, "prostate"),
    ]
