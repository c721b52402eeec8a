"""File listing."""

import pytest

from daunet.imaging import list_files


@pytest.fixture
def root(tmp_path):
    for name in ("b.nii", "._b.nii", "a/x.json", "a/b/anat/y.nii", ".git/z.nii", "c/anat/w.nii"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def list_names(root, *arguments):
    return [path.relative_to(root).as_posix() for path in list_files(root, *arguments)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*", ["b.nii"]),
        ("*/x.json", ["a/x.json"]),
        ("**/*.nii", ["a/b/anat/y.nii", "b.nii", "c/anat/w.nii"]),
        ("a*/**/anat/*", ["a/b/anat/y.nii"]),
    ],
)
def test_list_files_matches_pattern_and_skips_hidden_names(root, pattern, expected):
    assert list_names(root, pattern) == expected


def test_list_files_follows_links_without_entering_cycles(root):
    (root / "c/anat/cycle").symlink_to(root / "c")
    (root / "c/broken").symlink_to(root / "missing")
    (root / "c/link").symlink_to(root / "a/b")
    assert list_names(root / "c", "**/*") == ["anat/w.nii", "broken", "link/anat/y.nii"]


def test_list_files_skips_excluded_directories(root):
    assert list_names(root, "**/*", [root / "a"]) == ["b.nii", "c/anat/w.nii"]


@pytest.mark.parametrize("name", ["missing", "b.nii"])
def test_list_files_is_empty_for_non_directory(root, name):
    assert list_files(root / name) == list_files(root / name, "**/*") == []
