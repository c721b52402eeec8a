"""Generate `release_interface.json`: the commands, examples, flags, signatures and settings of daunet 0.1.0.

The output is a record of that release. Do not regenerate it to make a test pass. Set up commit e1a202c as described in
generate_release_workspace.py, install its `test` extra, and run:

    /tmp/venv/bin/python tests/data/generate_release_interface.py /tmp/v2
"""

import inspect
import io
import json
import re
import runpy
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from importlib.metadata import distribution
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

from daunet.trainers.lookup import BUILT_IN, find_trainer

import daunet

FUNCTIONS = [name for name in daunet.__all__ if inspect.isfunction(getattr(daunet, name))]
TRAINER_METHODS = [name for name, value in vars(daunet.BaseTrainer).items() if inspect.isfunction(value)]
CALLABLES = [
    *(f"daunet:{name}" for name in [*FUNCTIONS, "Predictor.load", "Predictor.__call__", "Stage", "Update"]),
    *(f"daunet:BaseTrainer.{name}" for name in TRAINER_METHODS if name[0] != "_" and name != "agreement"),
    "daunet.evaluation:score_case",
    "daunet.evaluation:Scores.mean",
    "daunet.testing:check_trainer",
]


def list_flags(entry_point):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        entry_point.load()(["--help"])
    return sorted(set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", output.getvalue(), re.M)))


def list_parameters(name):
    """Return each parameter's kind and, if it has one, its default."""
    return {
        p.name: p.kind.name + ("" if p.default is p.empty else f" = {p.default!r}")
        for p in inspect.signature(resolve_name(name)).parameters.values()
    }


def record_api_call(line, call_command):
    """Return the API function that a command line calls, and its keyword arguments."""
    calls = []
    recorders = {name: lambda _name=name, **arguments: calls.append((_name, arguments)) for name in FUNCTIONS}
    with patch.multiple(daunet, **recorders):
        call_command(line)
    return calls[0]


if __name__ == "__main__":
    release_directory = Path(sys.argv[1]).absolute()
    assert Path(daunet.__file__).is_relative_to(release_directory), f"Expected daunet from {release_directory}."
    manual = runpy.run_path(str(release_directory / "tests/commands/test_documentation.py"))
    pages = {
        page.stem.lower(): {
            "commands": [" ".join(line.split()) for line in manual["commands"](page)],
            "python": "\n".join(manual["examples"](page)),
        }
        for page in manual["PAGES"]
        if manual["commands"](page) or manual["examples"](page)
    }
    interface = {
        "pages": pages,
        "calls": {line: record_api_call(line, manual["call"]) for page in pages.values() for line in page["commands"]},
        "flags": {entry_point.name: list_flags(entry_point) for entry_point in distribution("daunet").entry_points},
        "signatures": {name: list_parameters(name) for name in CALLABLES},
        "settings": {name: " ".join(field.name for field in fields(find_trainer(name).Settings)) for name in BUILT_IN},
    }
    Path(__file__).with_name("release_interface.json").write_text(json.dumps(interface, indent=1) + "\n")
