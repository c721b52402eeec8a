"""Image I/O: find scans, read them as RAS volumes, and write results in each scan's own geometry and format."""

from daunet.imaging.dicom import DicomSeries
from daunet.imaging.discovery import Scan, find_scans
from daunet.imaging.formats import list_files, split_suffix
from daunet.imaging.io import (
    ScanSource,
    as_volume,
    read_channels,
    read_mask,
    read_scan,
    to_native_image,
    write_native_image,
    write_nifti,
)
from daunet.imaging.nifti import copy_nifti
from daunet.imaging.volume import Volume, align_to_reference

__all__ = [
    "DicomSeries",
    "Scan",
    "ScanSource",
    "Volume",
    "align_to_reference",
    "as_volume",
    "copy_nifti",
    "find_scans",
    "list_files",
    "read_channels",
    "read_mask",
    "read_scan",
    "split_suffix",
    "to_native_image",
    "write_native_image",
    "write_nifti",
]
