from pathlib import Path

import pytest

from daunet import DaunetError
from daunet.planning.plan import Budget
from daunet.storage import Record, write_table


def test_locked_table_is_written_to_pending_file(tmp_path, monkeypatch, caplog):
    path, replace = tmp_path / "metrics.csv", Path.replace
    write_table([{"step": 1}], path)

    def replace_unless_locked(partial_path, destination):
        if destination == path:
            raise PermissionError(13, "Access is denied")
        replace(partial_path, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        write_table([{"step": 2}], path)
    assert (tmp_path / "metrics.pending.csv").read_text().split() == ["step", "2"]
    assert "metrics.pending.csv" in caplog.text
    write_table([{"step": 3}], path)
    assert list(tmp_path.iterdir()) == [path]


def test_record_round_trips_non_utf8_file_names(tmp_path):
    class Files(Record):
        paths: dict[str, Path]

    name = b"M\xfcller".decode("utf-8", "surrogateescape")
    Files(paths={name: Path(name)}).save(tmp_path / "files.json")
    assert Files.load(tmp_path / "files.json").paths == {name: Path(name)}


def test_validator_message_has_no_pydantic_prefix(tmp_path):
    (tmp_path / "budget.json").write_text("{}")
    with pytest.raises(DaunetError, match="is not valid: expected either minutes or steps"):
        Budget.load(tmp_path / "budget.json")
