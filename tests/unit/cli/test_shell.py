import logging
import os
import subprocess
import sys

import pytest
import torch

import daunet
from daunet.cli.shell import create_parser, run_command

LOGGING_COMMAND = """
import logging, pathlib, sys, daunet
from daunet.cli.shell import create_parser, run_command
def train():
    for _ in range(3):
        logging.getLogger("daunet").info("ge \\u2192 philips")
    pathlib.Path(sys.argv[1]).touch()
daunet.train = train
sys.exit(run_command("train", create_parser(""), []))
"""


def run_function(monkeypatch, function):
    monkeypatch.setattr(daunet, "command", function, raising=False)
    return run_command("command", create_parser(""), [])


@pytest.mark.parametrize("is_pipe_closed", [True, False])
def test_closed_pipe_or_ascii_stdout_does_not_abort_command(tmp_path, is_pipe_closed):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as reader, os.fdopen(write_descriptor, "w") as writer:
        if is_pipe_closed:
            reader.close()
        command = [sys.executable, "-c", LOGGING_COMMAND, tmp_path / "model"]
        environment = os.environ | {"PYTHONIOENCODING": "utf-8" if is_pipe_closed else "ascii"}
        process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment, check=False)
    assert (process.returncode, process.stderr) == (0, b"")
    assert (tmp_path / "model").exists()


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_out_of_memory_prints_one_error_line(monkeypatch, capsys, allocate):
    assert run_function(monkeypatch, allocate) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Out of memory")


def test_other_runtime_errors_propagate(monkeypatch):
    with pytest.raises(RuntimeError, match="size"):
        run_function(monkeypatch, lambda: torch.ones(2) + torch.ones(3))


def test_warnings_go_to_stderr(monkeypatch, capsys):
    log = logging.getLogger("daunet.test")
    run_function(monkeypatch, lambda: (log.info("progress"), log.warning("empty mask")))
    assert tuple(capsys.readouterr()) == ("progress\n", "warning: empty mask\n")


def test_documented_submodules_are_attributes_of_daunet():
    code = "import daunet; daunet.evaluation.score_case, daunet.testing.check_trainer"
    subprocess.run([sys.executable, "-c", code], check=True)
