"""NIfTI and MGH headers."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.eulerangles import euler2mat

from daunet.errors import DaunetError
from daunet.imaging import align_to_reference, as_volume, copy_nifti, read_mask, read_scan, write_native_image
from tests.helpers.image_files import NOISE, OBLIQUE_AFFINE, RAMP, save_array, write_noise_image


def save_with_sform(path, sform, pixdim, qform_code=0, sform_code=2):
    image = nib.Nifti1Image(RAMP, None)
    image.header.set_qform(np.diag([*pixdim, 1]), qform_code)
    image.header.set_sform(sform, sform_code)
    nib.save(image, path)
    return path


def test_scaled_big_endian_file_with_singleton_axis_is_read(tmp_path, voxels):
    image = nib.Nifti1Image(voxels[..., None], np.eye(4), nib.Nifti1Header(endianness=">"), dtype=np.int16)
    image.header.set_slope_inter(0.5, -1024)
    nib.save(image, tmp_path / "scan.nii")
    scan = read_scan((tmp_path / "scan.nii").rename(tmp_path / "é (1).Nii"))
    assert scan.array.dtype == np.float32
    assert np.array_equal(scan.array, voxels * 0.5 - 1024)


@pytest.mark.parametrize(("size", "message"), [(30000, "over the limit"), (1200, "truncated")])
def test_oversized_header_raises_before_allocation(tmp_path, size, message):
    header = nib.Nifti1Header()
    header.set_data_shape((size,) * 3)
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with pytest.raises(DaunetError, match=message):
        read_scan(tmp_path / "huge.nii.gz")


@pytest.mark.parametrize(("actual_suffix", "suffix"), [(".nii", ".nii.gz"), (".nii.gz", ".nii")])
def test_compression_is_detected_from_the_contents(tmp_path, actual_suffix, suffix):
    path = write_noise_image(tmp_path / f"scan{actual_suffix}").rename(tmp_path / f"renamed{suffix}")
    assert np.array_equal(read_scan(path).array, NOISE)


def test_zero_vox_offset_means_after_the_header(tmp_path):
    contents = bytearray(write_noise_image(tmp_path / "scan.nii").read_bytes())
    contents[108:112] = bytes(4)
    (tmp_path / "scan.nii").write_bytes(contents)
    assert np.array_equal(read_scan(tmp_path / "scan.nii").array, NOISE)


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 4), (0, 0)])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_mask_keeps_qform_and_sform_and_drops_text_and_scaling(tmp_path, image_class, codes):
    image = image_class(RAMP * 0.37, None, dtype=np.int16)
    image.set_qform(np.diag([-0.5, 1, 4, 1]), codes[0])
    image.set_sform(OBLIQUE_AFFINE, codes[1])
    image.header["descrip"] = image.header["aux_file"] = b"Doe^Jane"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    nib.save(image, tmp_path / "scan.nii")
    scan = read_scan(tmp_path / "scan.nii")
    write_native_image(scan.array > 10, scan, tmp_path / "mask.nii")

    original, mask = nib.load(tmp_path / "scan.nii"), nib.load(tmp_path / "mask.nii")
    assert type(mask) is image_class
    assert (mask.header["qform_code"], mask.header["sform_code"]) == codes
    assert np.array_equal(mask.header.get_qform(), original.header.get_qform())
    assert np.array_equal(mask.header.get_sform(), original.header.get_sform())
    assert np.asarray(mask.dataobj).dtype == np.uint8
    assert np.array_equal(mask.dataobj, original.get_fdata() > 10)
    assert b"Doe" not in (tmp_path / "mask.nii").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int64, np.float64])
def test_mgz_accepts_any_dtype(tmp_path, dtype):
    nib.save(nib.MGHImage(RAMP, OBLIQUE_AFFINE[:, [1, 2, 0, 3]]), tmp_path / "scan.mgz")
    scan = read_scan(tmp_path / "scan.mgz")
    write_native_image(scan.array.astype(dtype), scan, tmp_path / "mask.mgz")
    mask = nib.load(tmp_path / "mask.mgz")
    assert np.array_equal(mask.dataobj, RAMP)
    assert np.array_equal(mask.affine, nib.load(tmp_path / "scan.mgz").affine)


def test_unit_sform_takes_its_voxel_size_from_pixdim(tmp_path):
    sform = nib.affines.from_matvec(euler2mat(0.3, 0.1, -0.2), (10, -20, 30))
    path = save_with_sform(tmp_path / "scan.nii", sform, (1.25, 1.25, 10))
    scan = read_scan(path)
    assert scan.affine == pytest.approx(as_volume(sitk.ReadImage(path)).affine, abs=1e-4)
    assert scan.spacing == as_volume(nib.load(path)).spacing == pytest.approx((1.25, 1.25, 10))

    write_native_image(scan.array > 3, scan, tmp_path / "mask.nii")
    assert np.array_equal(nib.load(tmp_path / "mask.nii").affine, nib.load(path).affine)
    assert read_mask(tmp_path / "mask.nii").spacing == scan.spacing

    nib.save(nib.Nifti1Image(RAMP, sform), tmp_path / "sform_only.nii")
    assert np.array_equal(align_to_reference(read_mask(tmp_path / "sform_only.nii"), scan, "mask"), scan.array)


@pytest.mark.parametrize(("codes", "expected_mm"), [((1, 4), 1), ((0, 2), 1.1), ((1, 1), 1.1)])
def test_scaled_sform_gives_the_voxel_size_unless_it_maps_to_a_template(tmp_path, codes, expected_mm):
    path = save_with_sform(tmp_path / "scan.nii", np.diag([1.1, 1.1, 1.1, 1]), (1, 1, 1), *codes)
    assert read_scan(path).spacing == pytest.approx([expected_mm] * 3)


@pytest.mark.parametrize(("image_class", "endianness"), [(nib.Nifti1Image, ">"), (nib.Nifti2Image, "<")])
def test_copy_nifti_keeps_only_voxels_and_geometry(tmp_path, voxels, image_class, endianness):
    image = image_class(voxels * 0.37, np.diag([-1, 2, 3, 1]), image_class.header_class(endianness=endianness))
    image.set_data_dtype(np.int16)
    for field in {"descrip", "aux_file", "db_name", "data_type", "intent_name", "unused_str"} & set(image.header):
        image.header[field] = b"Doe^Jane"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    source, target = tmp_path / "Doe^Jane.nii.gz", tmp_path / "copy.nii.gz"
    with gzip.open(source, "wb") as file:
        file.write(image.to_bytes())
    copy_nifti(source, target)
    assert b"Doe^Jane" not in target.read_bytes() + gzip.decompress(target.read_bytes())
    assert np.array_equal(nib.load(target).get_fdata(), nib.load(source).get_fdata())
    assert np.array_equal(nib.load(target).affine, image.affine)
    assert nib.load(target).get_data_dtype().itemsize == 2


def test_copy_nifti_copies_a_file_without_text_byte_for_byte(tmp_path, voxels):
    source = save_array(tmp_path, voxels)
    copy_nifti(source, tmp_path / "copy.nii.gz")
    assert (tmp_path / "copy.nii.gz").read_bytes() == source.read_bytes()
