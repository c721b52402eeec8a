"""Reading and writing in any format: value validation, masks and damaged files."""

import gzip
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from daunet.errors import DaunetError
from daunet.imaging import Volume, as_volume, read_mask, read_scan, to_native_image, write_nifti
from tests.helpers.image_files import NOISE, OBLIQUE_AFFINE, RAMP, save_array, write_noise_image

SUFFIXES = [".nii", ".nii.gz", ".mgz", ".nrrd", ".mha"]


def test_nonfinite_voxels_are_clamped_without_mutating_input():
    array = np.array([np.nan, -np.inf, np.inf, -1000, 0, 300], np.float32).reshape(1, 2, 3)
    assert as_volume(array, (1, 1, 1)).array.ravel().tolist() == [-1000, -1000, 300, -1000, 0, 300]
    assert np.isnan(array[0, 0, 0])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.full((3, 3, 3), 7, np.uint8), "blank"),
        (np.full((3, 3, 3), np.nan), "blank"),
        (np.stack([NOISE, NOISE], -1), r"4D \(20 x 20 x 20 x 2\)"),
        (NOISE.astype(np.complex64), "complex"),
        (np.zeros((3, 3, 3), [("R", "u1"), ("G", "u1"), ("B", "u1")]), "colour"),
    ],
)
def test_unsupported_voxels_raise_with_filename(tmp_path, array, message):
    with pytest.raises(DaunetError, match=f"image.nii.gz .*{message}"):
        read_scan(save_array(tmp_path, array))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"<html>Please sign in</html>" * 50, "not an image"),
        (lambda data: gzip.compress(b"<html>Please sign in</html>" * 50), "not an image"),
    ],
)
def test_damaged_file_raises_with_filename(tmp_path, suffix, damage, message):
    path = write_noise_image(tmp_path / f"scan{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DaunetError, match=f"scan{suffix} .*{message}"):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz", ".nrrd", ".mha"])
def test_flipped_bit_fails_checksum(tmp_path, suffix):
    path = write_noise_image(tmp_path / f"scan{suffix}")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DaunetError, match="damaged"):
        read_scan(path)


def test_missing_file_raises_with_filename(tmp_path):
    with pytest.raises(DaunetError, match=r"missing\.nii cannot be opened"):
        read_scan(tmp_path / "missing.nii")


@pytest.mark.parametrize(
    ("values", "labels", "dtype"),
    [
        ([0, 0.99999, 2.0000002, np.nan], [0, 1, 2, 0], np.uint8),
        ([0, 5, 201, 255], [0, 5, 201, 255], np.uint8),
        ([0, 0, 1, 2035], [0, 0, 1, 2035], np.uint16),
        ([-1, 0, 0, 200], [-1, 0, 0, 200], np.int16),
        ([0, 0, 0, 0], [0, 0, 0, 0], np.uint8),
    ],
)
def test_mask_keeps_values_in_smallest_dtype(tmp_path, values, labels, dtype):
    mask = read_mask(save_array(tmp_path, np.reshape(values, (1, 2, 2))))
    assert (mask.array.ravel().tolist(), mask.array.dtype) == (labels, dtype)


@pytest.mark.parametrize("threshold", [None, 50])
def test_soft_map_requires_threshold_in_unit_range(tmp_path, threshold):
    with pytest.raises(DaunetError, match=r"soft map.* 2 voxels.*such as 0\.5"):
        read_mask(save_array(tmp_path, np.reshape([0, 0.3, 0.5, 1], (1, 2, 2))), threshold)


@pytest.mark.parametrize(
    ("values", "threshold", "expected", "is_thresholded"),
    [
        ([0, 0.3, 0.5, 1], 0.5, [0, 0, 1, 1], True),
        ([0, 1, 2, 3.0], 0.5, [0, 1, 2, 3], False),
        ([0, 1, 1, 0.0], 0.5, [0, 1, 1, 0], False),
        (np.uint8([0, 127, 128, 255]), 128, [0, 0, 1, 1], True),
        (np.uint8([0, 1, 1, 0]), 50, [0, 1, 1, 0], False),
    ],
)
def test_threshold_binarizes_only_maps_of_its_scale(tmp_path, values, threshold, expected, is_thresholded):
    mask = read_mask(save_array(tmp_path, np.reshape(values, (1, 2, 2))), threshold)
    assert (mask.array.ravel().tolist(), mask.is_thresholded) == (expected, is_thresholded)


def test_concurrent_reads_match_sequential_reads(tmp_path):
    paths = [write_noise_image(tmp_path / f"scan{suffix}") for suffix in SUFFIXES] * 8
    with ThreadPoolExecutor(8) as executor:
        scans = list(executor.map(read_scan, paths))
    assert all(np.array_equal(scan.array, read_scan(path).array) for scan, path in zip(scans, paths, strict=True))


def test_reading_nifti_imports_neither_simpleitk_nor_torch(tmp_path):
    write_noise_image(tmp_path / "scan.nii.gz")
    (tmp_path / "scan.json").write_text("{}")
    code = "import sys, daunet.imaging as i; i.read_scan(i.find_scans(sys.argv[1])[0].channels[0]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert not {"SimpleITK", "torch"} & set(loaded)


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_interpolated_label_map_raises_even_with_threshold(tmp_path, threshold):
    with pytest.raises(DaunetError, match="neither labels nor probabilities") as error:
        read_mask(save_array(tmp_path, np.reshape([0, 0.6, 1.5, 2], (1, 2, 2))), threshold)
    assert "threshold" not in str(error.value).partition("neither")[2]


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("error_type", [TypeError, ValueError])
def test_internal_error_is_not_reported_as_a_damaged_file(tmp_path, monkeypatch, suffix, error_type):
    monkeypatch.setattr("daunet.imaging.Volume.from_storage", Mock(side_effect=error_type("internal error")))
    with pytest.raises(error_type, match="internal error"):
        read_scan(write_noise_image(tmp_path / f"scan{suffix}"))


def test_write_nifti_keeps_the_affine(tmp_path):
    write_nifti(Volume(RAMP, OBLIQUE_AFFINE), tmp_path / "new" / "plain.nii.gz")
    image = nib.load(tmp_path / "new" / "plain.nii.gz")
    assert np.array_equal(image.dataobj, RAMP)
    assert np.allclose([image.get_qform(), image.get_sform()], OBLIQUE_AFFINE, atol=1e-5)


def test_to_native_image_restores_input_type_and_geometry(tmp_path):
    affine = OBLIQUE_AFFINE[:, [2, 0, 1, 3]]
    scan = as_volume(nib.Nifti1Image(RAMP, affine))
    assert np.array_equal(to_native_image(scan.array, scan).dataobj, RAMP)
    assert np.array_equal(to_native_image(scan.array, scan).affine, affine)

    image = sitk.ReadImage(save_array(tmp_path, RAMP, affine=affine))
    scan = as_volume(image)
    assert np.array_equal(sitk.GetArrayFromImage(to_native_image(scan.array, scan)).T, RAMP)
    assert to_native_image(scan.array, scan).GetDirection() == image.GetDirection()

    scan = as_volume(RAMP, spacing=(3, 1, 2))
    assert scan.spacing == (3, 1, 2)
    assert np.array_equal(to_native_image(scan.array, scan), RAMP)


@pytest.mark.parametrize(
    ("image", "spacing"), [(RAMP, None), (RAMP, (1, 1)), (RAMP, (1, 0, 1)), ("a.nii", (1, 1, 1)), ([1], None)]
)
def test_as_volume_rejects_invalid_arguments(image, spacing):
    with pytest.raises(DaunetError, match=r"spacing|got list"):
        as_volume(image, spacing)
