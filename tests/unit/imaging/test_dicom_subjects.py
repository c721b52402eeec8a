"""Subject assignment by PatientID when DICOM series are imported."""

import numpy as np
import pytest

from daunet import import_scans
from daunet.errors import DaunetError
from daunet.imaging import find_scans, read_scan, write_native_image
from tests.helpers.image_files import write_dicom_series


def get_subject_indices(dataset):
    subjects = [case.subject for case in dataset.cases]
    return [subjects.index(subject) for subject in subjects]


def write_patient_series(root, patient_ids):
    """Write a series for each directory name -> PatientID. The name seeds the voxels, so that none is a duplicate."""
    for name, patient_id in patient_ids.items():
        voxels = np.random.default_rng(list(name.encode())).integers(1, 999, (12, 10, 2), np.int16)
        write_dicom_series(root / name, voxels, PatientID=patient_id)


def import_directory(root, name, workspace="workspace", **options):
    return import_scans("Study", "site", root / name, workspace=root / workspace, **options)


@pytest.mark.parametrize("patient_ids", [("MRN1", "MRN2"), ("ANON", "ANON"), ("", "")])
def test_series_of_one_patient_share_a_subject(tmp_path, patient_ids):
    for name, patient_id in zip(["p01", "p02"], patient_ids, strict=True):
        write_patient_series(tmp_path / "all", {f"{name}/ct": patient_id, f"{name}/cbct1": patient_id})
    dataset, second = import_directory(tmp_path, "all", test_fraction=0.5), import_directory(tmp_path, "all", "second")
    assert get_subject_indices(dataset) == [0, 0, 2, 2]
    assert sorted(case.test for case in dataset.cases) == [False, False, True, True]
    assert [case.subject for case in second.cases] == [case.subject for case in dataset.cases]


def test_patient_is_matched_across_imports(tmp_path):
    write_patient_series(tmp_path, {"train/a": "MRN1", "train/b": "MRN2", "test/c": "MRN2"})
    assert "MRN" not in (import_directory(tmp_path, "train").directory / "dataset.json").read_text()
    with pytest.raises(DaunetError, match=r"b_patient2.* both"):
        import_directory(tmp_path, "test", test=True)
    assert get_subject_indices(import_directory(tmp_path, "test", test=True, subject="")) == [0, 1, 2]


def test_identifying_directory_names_match_masks_and_are_not_stored(tmp_path, caplog):
    write_patient_series(tmp_path, {"all/MRN77/ct": "MRN77", "all/MRN77/cbct": "MRN77"})
    scan = read_scan(find_scans(tmp_path / "all/MRN77/ct")[0].channels[0])
    write_native_image(scan.array > 0, scan, tmp_path / "masks/MRN77_ct.nii.gz")
    with caplog.at_level("INFO", "daunet"):
        dataset = import_directory(tmp_path, "all", labels=tmp_path / "masks", subject="^[^_]+")
    assert [case.name.partition("_")[2] for case in dataset.cases if case.label] == ["ct"]
    assert get_subject_indices(dataset) == [0, 0]
    assert "MRN" not in caplog.text + (dataset.directory / "dataset.json").read_text()
