import os
from pathlib import Path

import pytest

from daunet import DaunetError
from daunet.output_manifest import MANIFEST_FILE, OutputManifest


def write_text(path, text, source="scan", **options):
    with OutputManifest(path.parent, **options).write(path, source, {"text": text}) as partial_path:
        partial_path.write_text(text)


def test_only_unedited_output_of_same_source_is_replaced_or_removed(tmp_path):
    unedited, edited, other_source, unrecorded = (tmp_path / name for name in "abcd")
    for path, source in ((unedited, "scan"), (edited, "scan"), (other_source, "/patients/Doe")):
        write_text(path, "old", source)
    edited.write_text("correction")
    unrecorded.write_text("notes")
    for path, reason in ((edited, "edited since"), (other_source, "different input"), (unrecorded, "did not write")):
        content = path.read_text()
        with pytest.raises(DaunetError, match=reason):
            write_text(path, "new")
        assert not OutputManifest(tmp_path).remove(path, "scan")
        assert path.read_text() == content
    write_text(unedited, "new")
    assert unedited.read_text() == "new"
    assert OutputManifest(tmp_path).remove(unedited, "scan")
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST_FILE, "b", "c", "d"}
    assert "Doe" not in (tmp_path / MANIFEST_FILE).read_text()


def test_identical_file_is_no_conflict_and_keeps_its_mtime(tmp_path):
    (tmp_path / "a").write_text("same")
    os.utime(tmp_path / "a", (0, 0))
    write_text(tmp_path / "a", "same")
    assert (tmp_path / "a").stat().st_mtime == 0


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_crash_around_rename_keeps_edits_detectable(tmp_path, monkeypatch, is_renamed, is_legacy):
    path, replace = tmp_path / "a", Path.replace
    path.write_text("old") if is_legacy else write_text(path, "old")

    def replace_and_exit(staged_path, destination):
        if is_renamed:
            replace(staged_path, destination)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_and_exit)
        write_text(path, "new", is_legacy_output=lambda _: is_legacy)
    assert OutputManifest(tmp_path).find_conflict(path, "scan") is None
    if not is_legacy:
        assert OutputManifest(tmp_path).get_metadata(path) == {"text": path.read_text()}
    path.write_text("correction")
    assert "edited" in OutputManifest(tmp_path).find_conflict(path, "scan")


def test_journal_tolerates_truncated_line_and_is_compacted(tmp_path):
    write_text(tmp_path / "a", "first")
    with (tmp_path / MANIFEST_FILE).open("a") as journal:
        journal.write('\n{"b": {"12')
    for index in range(250):
        write_text(tmp_path / "b", str(index))
    OutputManifest(tmp_path).check([tmp_path / "a", tmp_path / "b"], "scan")
    assert len((tmp_path / MANIFEST_FILE).read_text().splitlines()) < 125
