import subprocess
import sys
from importlib.metadata import distribution

import pytest

from daunet.cli import commands

ENTRY_POINTS = distribution("daunet").entry_points.select(group="console_scripts")


def test_entry_points_import_no_heavy_library():
    modules = [entry_point.module for entry_point in ENTRY_POINTS]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert len(modules) > 5
    assert not {"torch", "numpy", "pydantic"} & set(imported)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS, ids=lambda entry_point: entry_point.name)
def test_every_option_has_help(entry_point, monkeypatch):
    monkeypatch.setattr(commands, "run_command", lambda function_name, parser, argv: parser)
    parser = entry_point.load()()
    assert parser.description
    assert parser.format_help()
    assert [action.dest for action in parser._actions if not action.help] == []
