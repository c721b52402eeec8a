"""Convert Calgary-Campinas (Souza et al. 2018) to the datasets CC359 and CC359_tissue, split as in Saat et al. 2022."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from daunet.dataset_conversion.download import DownloadedFile, open_download

from daunet.datasets import Dataset
from daunet.datasets.loading import find_dataset_directory, read_dataset
from daunet.datasets.splits import sample_names
from daunet.errors import DaunetError, format_truncated_list, match_name, raise_problems
from daunet.imaging import Volume
from daunet.importing.importer import import_items
from daunet.importing.masks import MaskSource, open_mask_file
from daunet.importing.registration import ImportOptions
from daunet.importing.staging import ImportItem, open_staging_directory
from daunet.parallel import map_collecting_errors
from daunet.workspace import Workspace

log = logging.getLogger(__name__)

FILE_NAME_PATTERN = re.compile(
    r"(?P<stem>CC(?P<number>\d{4})_(?P<vendor>philips|siemens|ge)_(?P<field>15|3)_\d+_[MF])"
    r"(?P<suffix>|_staple|_ss|_manual|_pveseg)\.nii(\.gz)?"
)
FILE_TYPES = {"": "scan", "_staple": "staple", "_ss": "ml", "_manual": "manual", "_pveseg": "tissue"}  # by suffix
MASK_ARCHIVES = {"staple": "Silver-standard-STAPLE", "ml": "Silver-standard-machine-learning", "manual": "Manual"}
TISSUE_CLASSES = {1: "CSF", 2: "GM", 3: "WM"}
TEST_FRACTION = LABELED_FRACTION = 0.2

# The validation and test lists of Saat et al., which together make the paper's 12 test scans per vendor at 3 T.
TEST_NUMBERS = {
    *(60, 67, 70, 75, 77, 78, 89, 90, 98, 104, 109, 117),  # Philips
    *(181, 186, 188, 192, 196, 199, 207, 219, 220, 226, 227, 231),  # Siemens
    *(301, 304, 310, 315, 318, 327, 332, 337, 348, 351, 356, 357),  # GE
}
# The paper omits 1.5 T. Sampling from all subject numbers gives a partial download the same split as a complete one.
NUMBERS_15T = (range(1, 60), range(120, 180), range(240, 300))
TEST_NUMBERS |= {int(n) for numbers in NUMBERS_15T for n in sample_names(map(str, numbers), TEST_FRACTION, "test")}


@dataclass(frozen=True, order=True)
class Subject:
    """The fields of a file name."""

    stem: str  # such as CC0001_philips_15_55_M; also the case name
    number: int
    domain: str


def convert(download: Path, masks: str, workspace: Workspace, overwrite: bool = False) -> list[Dataset]:
    """Create CC359 with the brain `masks`, and CC359_tissue if there are tissue masks. See `daunet.convert`."""
    masks = match_name("brain mask type", masks, MASK_ARCHIVES)
    if not download.exists():
        raise DaunetError(f"{download} does not exist. Give the directory that contains Original.zip or Original/.")
    with open_staging_directory(workspace) as staging_directory, open_download(download, staging_directory) as listing:
        files = _classify_files(listing)
        _check_download(files, masks, download)

        def extract_files(file_type: str) -> dict[Subject, Path]:
            sources = list(files[file_type].values())
            paths, problems = map_collecting_errors(lambda file: file.extract(staging_directory), sources, "Extracting")
            raise_problems("The download cannot be extracted", problems)
            return dict(zip(files[file_type], paths, strict=True))

        def import_dataset(name: str, scans: dict[Subject, Path], mask_type: str, classes: dict[int, str]) -> Dataset:
            open_mask = _open_tissue_mask if mask_type == "tissue" else _open_brain_mask
            mask_sources = {subject: open_mask(path) for subject, path in extract_files(mask_type).items()}
            directory = find_dataset_directory(name, workspace)
            labeled_stems = {case.name for case in read_dataset(directory).cases if case.label} if directory else set()
            items = _create_items(scans, mask_sources, labeled_stems, mask_type)
            options = ImportOptions(("MR",), classes, overwrite=overwrite, keep_masks=True)
            return import_items(name, items, options, workspace, staging_directory)

        brain_dataset = import_dataset("CC359", extract_files("scan"), masks, {1: "brain"})
        if not files["tissue"].keys() & files["scan"].keys():
            log.info("CC359_tissue was not created: the download has no tissue masks (WM-GM-CSF).")
            return [brain_dataset]
        # Importing the stored scans lets the two datasets share these files as hard links.
        stored_paths = {case.name: case.images[0] for case in brain_dataset.cases}
        stored_scans = {subject: stored_paths[subject.stem] for subject in files["scan"]}
        return [brain_dataset, import_dataset("CC359_tissue", stored_scans, "tissue", TISSUE_CLASSES)]


def _classify_files(files: Iterable[DownloadedFile]) -> dict[str, dict[Subject, DownloadedFile]]:
    """Return file type -> subject -> file, for each value of FILE_TYPES."""
    candidates = defaultdict(list)
    for file in files:
        if match := FILE_NAME_PATTERN.fullmatch(file.virtual_path.name):
            subject = Subject(match["stem"], int(match["number"]), match["vendor"] + match["field"].removesuffix("3"))
            is_tissue = not match["suffix"] and _get_directory_type(file) == "wmgmcsf"
            candidates["tissue" if is_tissue else FILE_TYPES[match["suffix"]], subject].append(file)
    classified: dict[str, dict[Subject, DownloadedFile]] = {file_type: {} for file_type in FILE_TYPES.values()}
    problems = []
    for (file_type, subject), copies in sorted(candidates.items(), key=lambda entry: entry[0]):
        first, *others = [file for file in copies if _get_directory_type(file) == "original"] or copies
        classified[file_type][subject], path = first, first.virtual_path
        # An archive beside its extracted directory gives each file twice, with equal sizes.
        if conflicts := [f.virtual_path for f in others if f.virtual_path.name == path.name and f.size != first.size]:
            problems.append(f"{path} and {conflicts[0]} differ. Remove one (tissue masks go in WM-GM-CSF).")
    raise_problems("The download is ambiguous", problems)
    return classified


def _get_directory_type(file: DownloadedFile) -> str | None:
    """A tissue mask has the same file name as its scan, so only the enclosing directory or archive identifies it."""
    matches = re.findall("wmgmcsf|original", re.sub(r"[-_ ]", "", str(file.virtual_path.parent).lower()))
    return matches[-1] if matches else None


def _check_download(files: Mapping[str, Mapping[Subject, DownloadedFile]], masks: str, download: Path) -> None:
    if not files["scan"]:
        raise DaunetError(f"{download} has no scan named like CC0001_philips_15_55_M.nii.gz. Add Original.zip to it.")
    if not files[masks].keys() & files["scan"].keys():
        hint = "".join(f", or use --masks {other}" for other in MASK_ARCHIVES if files[other] and other != masks)
        raise DaunetError(f"{download} has no {masks} masks of its scans. Add {MASK_ARCHIVES[masks]}.zip to it{hint}.")


def _create_items(
    scans: Mapping[Subject, Path], masks: Mapping[Subject, MaskSource], labeled_stems: set[str], mask_type: str
) -> list[ImportItem]:
    """`labeled_stems` are the cases for which the dataset already has a mask."""
    stems_without_mask = {subject.stem for subject in scans if subject not in masks}
    if stems := sorted(stems_without_mask - labeled_stems):
        log.info("Unlabelled scans, with no %s mask (%d): %s", mask_type, len(stems), format_truncated_list(stems))
    if stems := sorted(stems_without_mask & labeled_stems):
        message = "Scans with no %s mask keep their stored one (%d): %s. To avoid mixing, use a new --workspace."
        log.warning(message, mask_type, len(stems), format_truncated_list(stems))
    if stems := [subject.stem for subject in masks if subject not in scans]:
        log.info("Skipped %s masks without a scan (%d): %s", mask_type, len(stems), format_truncated_list(stems))
    labeled = [s for s in scans if (s in masks or s.stem in labeled_stems) and s.number not in TEST_NUMBERS]
    withheld = set()
    for domain in {subject.domain for subject in labeled}:
        domain_stems = {subject.stem for subject in labeled if subject.domain == domain}
        withheld |= domain_stems - (sample_names(domain_stems, LABELED_FRACTION, "labelled subset") or domain_stems)
    return [
        ImportItem(s.stem, s.domain, (scan,), masks.get(s), test=s.number in TEST_NUMBERS, withheld=s.stem in withheld)
        for s, scan in scans.items()
    ]


def _open_brain_mask(path: Path) -> MaskSource:
    """STAPLE masks are probabilities, with a background that is tiny but not zero."""
    read = open_mask_file(path, threshold=0.5).read
    return MaskSource(str(path), lambda scan: replace(scan, array=(read(scan).array > 0).view(np.uint8)))


def _open_tissue_mask(path: Path) -> MaskSource:
    """The download does not state which value is which tissue. On T1, intensity rises from CSF to grey to white."""

    def read(scan: Volume) -> Volume:
        mask = open_mask_file(path).read(scan)
        tissue, intensity = mask.array[::2, ::2, ::2], scan.array[::2, ::2, ::2]
        means = [intensity[tissue == value].mean() for value in TISSUE_CLASSES if (tissue == value).any()]
        if any(darker >= brighter for darker, brighter in pairwise(means)):
            log.warning("Check %s: its scan's mean intensity does not rise from 1 (CSF) to 3 (WM).", path.name)
        return mask

    return MaskSource(str(path), read)
