"""torch.compile, with a mocked compiler."""

import time

import pytest
import torch

from daunet import BaseTrainer, testing


@pytest.mark.parametrize("failing_pass", [None, "forward", "backward"])
def test_compilation_is_not_charged_and_failure_falls_back_to_eager(tmp_path, monkeypatch, caplog, failing_pass):
    clock, compiled_passes = [0.0], []

    def compile_pass(name):
        if name not in compiled_passes:
            clock[0] += 100
        compiled_passes.append(name)
        if name == failing_pass:
            raise RuntimeError("Python.h: No such file or directory")

    def compile_function(function, **_options):
        def run_compiled(network, image):
            compile_pass("forward")
            features = function(network, image)
            features[-1].register_hook(lambda gradient: compile_pass("backward"))
            return features

        return run_compiled

    trial = testing.create_trial(BaseTrainer, {}, 2, tmp_path)
    eager, compiled = trial.build_engine(), trial.build_engine()
    list(eager.iterate_steps())
    monkeypatch.setattr("daunet.training.compilation.can_compile", lambda device: True)
    monkeypatch.setattr("daunet.training.compilation.MIN_BUDGET", (1, 1))
    monkeypatch.setattr(torch, "compile", compile_function)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    compiled.compiler.enable(compiled.trainer.network, compiled.budget)
    list(compiled.iterate_steps())
    assert compiled_passes.count("forward") == (1 if failing_pass else 3)
    assert compiled.state.seconds == 0
    assert ("Python.h" in caplog.text) == bool(failing_pass)
    torch.testing.assert_close(compiled.trainer.state_dict(), eager.trainer.state_dict(), rtol=0, atol=0)
