"""Data loading in worker processes."""

import multiprocessing
import subprocess
import sys
from dataclasses import replace

import pytest

from daunet import DaunetError, testing
from daunet.training.cohort import Cohort
from daunet.training.data import DataLoaders
from daunet.training.settings import SamplingSettings
from tests.helpers.engines import CPU, preprocess_dataset

PREEMPTED_SCRIPT = """
import os, signal, time
import daunet
from daunet.training.data import DataLoaders

class PreemptedTrainer(daunet.BaseTrainer):
    def loss(self, step):
        if step.number == 3:
            os.killpg(0, signal.SIGTERM)
            time.sleep(1)
            print("loaded batches:", len([step.load_batch("source") for _ in range(5)]))
        return self.supervised(step.source)

DataLoaders.worker_count = property(lambda self: 1, lambda self, _: None)
daunet.train("Spheres", PreemptedTrainer, "a", steps=9, device="cpu", output="run")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="spawning workers is slow")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_streams_share_one_worker_pool_and_report_a_killed_worker(tmp_path):
    loaders = testing.create_trial("Unlearning", {}, 1, tmp_path).build_engine().data_loaders
    loaders.worker_count, other_children = 2, set(multiprocessing.active_children())
    try:
        for name in ("source", "target", "all_domains"):
            loaders.load_batch(name)
        workers = set(multiprocessing.active_children()) - other_children
        assert len(workers) == 2
        for queue in loaders._prefetched.values():  # an idle worker holds no half-written result
            [future.result() for future in queue]
        next(iter(workers)).kill()
        with pytest.raises(DaunetError, match="was killed"):
            [loaders.load_batch("source") for _ in range(10_000)]
    finally:
        loaders.close()
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs a main guard")
def test_workers_need_no_main_guard_and_survive_sigterm_to_process_group(workspace):
    script = workspace / "preempted.py"
    script.write_text(PREEMPTED_SCRIPT)
    job = subprocess.run([sys.executable, script], capture_output=True, text=True, start_new_session=True, timeout=120)
    assert "loaded batches: 5" in job.stdout, job.stderr
    assert job.stderr.endswith("KeyboardInterrupt\n")


def test_spawned_workers_load_same_batches_and_propagate_errors(workspace, monkeypatch):
    monkeypatch.setattr("daunet.training.data.START_METHOD", "spawn")
    plan, cases = preprocess_dataset("Spheres")
    missing_cases = [replace(cases[0], image_file=workspace / "missing.npy")]
    in_process, in_worker = (
        DataLoaders(Cohort(("a",), cases, target=missing_cases), plan, SamplingSettings(), [0], CPU) for _ in range(2)
    )
    in_worker.worker_count = 1
    assert all(in_process.load_batch("source").image.equal(in_worker.load_batch("source").image) for _ in range(3))
    with pytest.raises(FileNotFoundError, match=r"missing\.npy"):
        in_worker.load_batch("target")
    in_worker.close()
