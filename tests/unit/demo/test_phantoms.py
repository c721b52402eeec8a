import numpy as np
import pytest
from scipy import ndimage

from daunet import DaunetError
from daunet.demo.head import SCANNERS, generate_head_phantom
from daunet.demo.pelvis import generate_pelvis_phantom, simulate_cone_beam_scan
from daunet.evaluation import compute_dice

DOMAINS = [(generate_head_phantom, "standard", "ratio"), (generate_pelvis_phantom, "CT", "CBCT")]


@pytest.mark.parametrize(("generate_phantom", "source", "target"), DOMAINS)
def test_anatomy_depends_on_seed_but_not_domain(generate_phantom, source, target):
    image, labels = generate_phantom(3, target)
    assert (image.array.dtype, labels.array.dtype) == (np.float32, np.uint8)
    assert image.shape == labels.shape
    assert np.array_equal(image.affine, labels.affine)
    assert np.array_equal(generate_phantom(3, target.lower())[0].array, image.array)
    assert np.array_equal(generate_phantom(3, source)[1].array, labels.array)
    assert compute_dice(generate_phantom(4, source)[1].array == 2, labels.array == 2) < 0.8


@pytest.mark.parametrize(("generate_phantom", "source", "target"), DOMAINS)
def test_unknown_domain_error_lists_valid_domains(generate_phantom, source, target):
    with pytest.raises(DaunetError, match=f"{source}.*{target}"):
        generate_phantom(0, "PET")


@pytest.mark.parametrize(("generate_phantom", "domain"), [domains[:2] for domains in DOMAINS])
@pytest.mark.parametrize("seed", range(6))
def test_every_structure_is_present_and_inside_image(generate_phantom, domain, seed):
    labels = generate_phantom(seed, domain)[1].array
    assert np.bincount(labels.ravel(), minlength=4).min() > 200
    assert np.count_nonzero(labels[1:-1, 1:-1, 1:-1]) > 0.999 * np.count_nonzero(labels)


@pytest.mark.parametrize("scanner", SCANNERS)
def test_tissues_have_t1_order_and_contrast_above_noise(scanner):
    image, labels = (volume.array for volume in generate_head_phantom(0, scanner))
    csf, gray, white = ndimage.median(image, labels, [1, 2, 3])
    differences = np.diff(image, axis=0)[ndimage.binary_erosion(labels == 3, iterations=2)[1:]]
    assert min(gray - csf, white - gray) > 2 * differences.std() / np.sqrt(2)


def test_only_ratio_scanner_has_bright_background():
    images = {scanner: generate_head_phantom(0, scanner)[0].array for scanner in SCANNERS}
    assert [name for name, image in images.items() if image[:4, :4].mean() > image.mean() / 2] == ["ratio"]


def test_ct_has_hounsfield_units_and_anatomical_organ_positions():
    image, labels = generate_pelvis_phantom(1, "CT")
    assert np.multiply(image.shape, image.spacing).tolist() == [192, 192, 192]
    assert np.percentile(image.array, 0.5) == pytest.approx(-1000, abs=30)
    assert 0 < np.median(image.array[labels.array == 1]) < 30
    bladder, rectum, prostate = ndimage.center_of_mass(labels.array, labels.array, [1, 2, 3])
    assert rectum[1] < prostate[1]
    assert prostate[2] < bladder[2]


def test_cone_beam_scan_has_cupping_and_preserves_positions():
    x, y = np.indices((96, 96)) - 48
    hu = np.where(np.hypot(x, y) < 36, 0.0, -1000)
    hu[59:62, 29:32] = 2000
    scan = simulate_cone_beam_scan(np.stack([hu] * 4, axis=2), 3.0, 64, np.random.default_rng(0)).mean(axis=2)
    assert np.unravel_index(scan.argmax(), scan.shape) == (60 - 16, 30 - 16)
    assert scan[28:36, 28:36].mean() < 0.95 * scan[28:36, -4:].mean()
