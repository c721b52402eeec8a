"""Change a dataset's files all at once, without losing a file that daunet did not write.

dataset.json alone defines the dataset, so replacing it commits the transaction. New files are moved into position
before that. A file that replaces another goes to .pending/ instead, where the committed dataset.json points until the
file has been copied into position. After a kill at any instant the dataset is either the old or the new one.
"""

import filecmp
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daunet.datasets.dataset_json import DATASET_FILE, FILE_ENDING, PENDING_DIRECTORY, CaseRecord, DatasetJson
from daunet.errors import DaunetError, format_truncated_list, raise_problems
from daunet.imaging import read_mask
from daunet.importing.staging import StagedCase, changes_values, link_or_copy, remap_mask_file
from daunet.output_manifest import OutputManifest
from daunet.parallel import map_collecting_errors
from daunet.storage import hash_file

log = logging.getLogger(__name__)

BACKUP_DIRECTORY = "replaced"  # edited masks that --overwrite replaced or dropped
# The `source` values in the output manifest. An import may replace only IMPORTED files.
IMPORTED, EDITED = "import", "edit in the dataset"


class FileUpdate(NamedTuple):
    """The new contents of one file of the dataset."""

    case_name: str
    staged_path: Path
    source: str  # IMPORTED or EDITED


class DatasetTransaction:
    """Collects file updates, and applies them in `commit`. Paths of stored files are relative to `directory`.

    Args:
        staging_directory: A temporary directory on the same file system.
        overwrite: Whether to replace files that were edited in the dataset. Edited masks are backed up first.
    """

    def __init__(self, directory: Path, staging_directory: Path, overwrite: bool) -> None:
        self.directory, self._staging_directory, self._overwrite = directory, staging_directory, overwrite
        self._manifest = OutputManifest(directory)
        self._updates: dict[Path, FileUpdate] = {}
        self._backups: list[Path] = []
        self._superseded: set[Path] = set()  # deleted after the commit
        self._orphans: set[Path] = set()  # of a killed import; deleted only if daunet wrote them
        self._kept_edits: list[Path] = []
        self.conflicts: list[str] = []

    def recover(self, dataset_json: DatasetJson) -> DatasetJson:
        """Finish a transaction that was killed after its commit, and return `dataset_json` without pending files."""
        pending = [Path(path) for record in dataset_json.extension.cases.values() for path in record.pending_files]
        for path in pending:
            is_outdated = (self.directory / path).is_file() and not self._is_identical(PENDING_DIRECTORY / path, path)
            if is_outdated and path.parent.name.startswith("labels") and not self._is_replaceable(path):
                self._back_up(path)
        if pending:
            return self._apply_pending_files(dataset_json)
        shutil.rmtree(self.directory / PENDING_DIRECTORY, ignore_errors=True)
        return dataset_json

    def remap_stored_masks(self, cases: Mapping[str, CaseRecord], mapping: Mapping[int, int]) -> None:
        """Schedule the stored masks of `cases`, edited or not, to be rewritten with `mapping` applied."""

        def remap(name: str) -> None:
            path = cases[name].get_label_path(name)
            staged_path = self._copy_to_staging(path)
            remap_mask_file(staged_path, mapping, self.directory / path)
            self._updates[path] = FileUpdate(name, staged_path, IMPORTED if self._is_replaceable(path) else EDITED)

        if changes_values(mapping):
            names = [n for n, r in cases.items() if r.labelled and (self.directory / r.get_label_path(n)).is_file()]
            raise_problems("Cannot renumber the stored masks", map_collecting_errors(remap, names, "Renumbering")[1])

    def add_case(self, name: str, case: StagedCase, record: CaseRecord, old_record: CaseRecord | None) -> None:
        """Schedule the files of the imported case `name`. Call `remap_stored_masks` first, and check `conflicts` after.

        `record` is its new entry in dataset.json, and `old_record` the one that it replaces.
        """
        channel_count = len(case.images)
        paths = record.get_image_paths(name, channel_count)
        old_paths = old_record.get_image_paths(name, channel_count) if old_record else paths
        for staged_path, path, old_path in zip(case.images, paths, old_paths, strict=True):
            self._updates[path] = FileUpdate(name, staged_path, IMPORTED)
            if old_record and not self._overwrite and self._would_lose_edits(old_path, staged_path):
                self._updates[path] = FileUpdate(name, self._copy_to_staging(old_path), EDITED)
                if self._manifest.has_record(self.directory / old_path):
                    self._kept_edits.append(path)
            if not old_record or path != old_path:
                self._check_unlisted_file(path)
        self._superseded |= set(old_paths) - set(paths)
        other_paths = record.model_copy(update={"labelled": not record.labelled}).get_image_paths(name, channel_count)
        self._orphans |= set(other_paths) - set(paths)

        path, had_mask = record.get_label_path(name), bool(old_record and old_record.labelled)
        if case.mask and had_mask:
            self._replace_mask(name, path, case.mask.path)
        elif case.mask:
            self._updates[path] = FileUpdate(name, case.mask.path, IMPORTED)
            self._check_unlisted_file(path)
        elif had_mask and not record.labelled:
            self._updates.pop(path, None)
            self._superseded.add(path)
            if not self._is_replaceable(path):
                self._backups.append(path)

    def get_current_path(self, path: Path) -> Path:
        """Return the file that now holds the contents that `path` will have after the commit."""
        return self._updates[path].staged_path if path in self._updates else self.directory / path

    def commit(self, dataset_json: DatasetJson) -> int:
        """Apply all updates, save `dataset_json`, and return the number of cases whose files changed."""
        for path in self._backups:
            self._back_up(path)
        cases, changed_names = dict(dataset_json.extension.cases), set()
        for path, (name, staged_path, source) in sorted(self._updates.items()):
            target = self.directory / path
            if target.is_file() and not self._is_identical(staged_path, path):
                pending_path = self.directory / PENDING_DIRECTORY / path
                pending_path.parent.mkdir(parents=True, exist_ok=True)
                staged_path.replace(pending_path)
                pending_files = cases[name].pending_files | {path.as_posix(): source}
                cases[name] = cases[name].model_copy(update={"pending_files": pending_files})
                changed_names.add(name)
            elif not target.is_file() or (source == IMPORTED and not self._is_replaceable(path)):
                changed_names |= set() if target.is_file() else {name}
                self._manifest.commit(staged_path, target, source)  # records an identical file as imported
        dataset_json = dataset_json.with_extension(cases=cases)
        dataset_json.save(self.directory / DATASET_FILE)
        if any(record.pending_files for record in cases.values()):
            self._apply_pending_files(dataset_json)
        for path in self._superseded | self._orphans:
            if not self._manifest.remove(self.directory / path, IMPORTED) and path in self._superseded:
                (self.directory / path).unlink()  # its contents were moved or backed up, or --overwrite replaced them
        if self._kept_edits:
            message = "Kept %d file(s) in %s that may have been edited since the import: %s. --overwrite replaces them."
            log.warning(message, len(self._kept_edits), self.directory, format_truncated_list(self._kept_edits))
        return len(changed_names)

    def _replace_mask(self, name: str, path: Path, staged_path: Path) -> None:
        if self._is_replaceable(path):
            self._updates[path] = FileUpdate(name, staged_path, IMPORTED)
        elif _have_equal_voxels(self.get_current_path(path), staged_path):
            # Runs are identified by their files' digests, so the stored bytes stay.
            current_path = self._updates[path].staged_path if path in self._updates else self._copy_to_staging(path)
            self._updates[path] = FileUpdate(name, staged_path if self._overwrite else current_path, IMPORTED)
        elif self._overwrite:
            self._updates[path] = FileUpdate(name, staged_path, IMPORTED)
            self._backups.append(path)
        elif self._manifest.has_record(self.directory / path):
            self._kept_edits.append(path)
        else:
            self.conflicts.append(
                f"{self.directory / path} differs from the imported mask, and may have been corrected since daunet 0.1 "
                f"stored it. Use --overwrite to replace it; a copy is kept in {BACKUP_DIRECTORY}/."
            )

    def _check_unlisted_file(self, path: Path) -> None:
        """Report a conflict, or schedule a backup, if `path` holds a user's file that dataset.json does not list."""
        if self._would_lose_edits(path, self._updates[path].staged_path):
            if self._overwrite:
                self._backups.append(path)
            else:
                conflict = self._manifest.find_conflict(self.directory / path, IMPORTED)
                self.conflicts.append(f"{conflict} Move it away, or use --overwrite.")

    def _apply_pending_files(self, dataset_json: DatasetJson) -> DatasetJson:
        cases = dataset_json.extension.cases
        for record in cases.values():
            for path, source in record.pending_files.items():
                staged_path = self._copy_to_staging(PENDING_DIRECTORY / path)
                self._manifest.commit(staged_path, self.directory / path, source, overwrite=True)
        cases = {name: record.model_copy(update={"pending_files": {}}) for name, record in cases.items()}
        dataset_json = dataset_json.with_extension(cases=cases)
        dataset_json.save(self.directory / DATASET_FILE)
        shutil.rmtree(self.directory / PENDING_DIRECTORY, ignore_errors=True)
        return dataset_json

    def _is_replaceable(self, path: Path) -> bool:
        """Return whether `path` is missing, or is an imported file that is unedited."""
        return self._manifest.find_conflict(self.directory / path, IMPORTED) is None

    def _is_identical(self, other_path: Path, path: Path) -> bool:
        return filecmp.cmp(self.directory / other_path, self.directory / path, shallow=False)

    def _would_lose_edits(self, path: Path, staged_path: Path) -> bool:
        """Return whether replacing `path` by `staged_path` would lose contents that daunet did not import."""
        return not self._is_replaceable(path) and not self._is_identical(staged_path, path)

    def _copy_to_staging(self, path: Path) -> Path:
        staged_path = Path(tempfile.mkdtemp(dir=self._staging_directory), path.name)
        link_or_copy(self.directory / path, staged_path)
        return staged_path

    def _back_up(self, path: Path) -> None:
        name = f"{path.name.removesuffix(FILE_ENDING)}.{hash_file(self.directory / path)[:8]}{FILE_ENDING}"
        backup_path = self.directory / BACKUP_DIRECTORY / name
        backup_path.parent.mkdir(exist_ok=True)
        shutil.copyfile(self.directory / path, backup_path)
        log.info("%s may have been edited. Its previous contents are in %s", path, backup_path)


def _have_equal_voxels(first_path: Path, second_path: Path) -> bool:
    try:
        first, second = read_mask(first_path), read_mask(second_path)
    except DaunetError:
        return False
    return np.array_equal(first.array, second.array) and np.allclose(first.affine, second.affine, atol=1e-4)
