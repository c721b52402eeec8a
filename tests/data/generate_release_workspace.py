"""Generate `release_workspace.tar.xz`: a workspace, models, predictions and scores written by daunet 0.1.0.

The output is a record of that release. Do not regenerate it to make a test pass. This script imports the released
code, including its internal names, so it runs only against these two commits:

    mkdir /tmp/v2 /tmp/v1
    git archive e1a202c | tar -x -C /tmp/v2    # daunet 0.1.0, model format version 2
    git archive 6ad659f | tar -x -C /tmp/v1    # the last commit that wrote model format version 1
    python -m venv /tmp/venv && /tmp/venv/bin/pip install -e /tmp/v2
    /tmp/venv/bin/python tests/data/generate_release_workspace.py /tmp/v2 /tmp/v1
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import torch
from safetensors.torch import load_file, save_file

import daunet
from daunet.training.engine import Engine

ARCHIVE = Path(__file__).absolute().with_name("release_workspace.tar.xz")
EXAMPLE_TRAINER = "entropy_minimisation.py:EntropyMinimisation"
ADAPTATION = {"source": "a", "target": "b", "steps": 120}
# Keyword arguments of daunet.train. Every source_share is 0.75, so the adaptation runs share one source run.
FINISHED_RUNS = {
    "baseline": {"trainer": "Baseline", **ADAPTATION},
    "fold": {"trainer": "Baseline", "source": "a", "steps": 60, "fold": 0},
    "fine_tune": {"trainer": "FineTuneFirst", **ADAPTATION},
}
# The arguments, and the step (after the source run) at which SIGINT arrives.
INTERRUPTED_RUNS = {
    "baseline": ({"trainer": "Baseline", **ADAPTATION, "seed": 1}, 100),
    "mean_teacher": ({"trainer": "MeanTeacher", **ADAPTATION}, 15),
    "unlearning": ({"trainer": "Unlearning", **ADAPTATION, "settings": {"source_share": 0.75}}, 15),
    "auto": ({"trainer": "Auto", **ADAPTATION, "settings": {"source_share": 0.75, "restyle_iterations": 4}}, 15),
    "example_trainer": ({"trainer": EXAMPLE_TRAINER, **ADAPTATION, "settings": {"source_share": 0.75}}, 15),
}


def write_scans(directory, count, seed, exponent):
    """Write noisy ellipsoids (class 1) with a brighter core (class 2) to `images/` and `labels/`."""
    shape = (20, 24, 8)
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        centre = (np.array(shape) - 1) / 2 + rng.uniform(-1, 1, 3) * [0.3, 3, 0.5]
        radius = np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) * [1, 1, 2], axis=-1)
        label = (radius < rng.uniform(6, 8)).astype(np.uint8) + (radius < rng.uniform(3.5, 4.5))
        image = (20 * (label + 1.0) ** exponent + rng.normal(0, 2, shape)).astype(np.uint8)
        for kind, array in (("images", image), ("labels", label)):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, np.diag([1, 1, 2, 1.0])), directory / kind / f"s{seed}_{index}.nii.gz")


def write_edited_plan(plan_file, dimensions):
    plan = json.loads(plan_file.read_text())
    plan["network"] |= {"widths": [4, 8], "kernels": [[3] * dimensions] * 2}
    plan["network"]["strides"] = [[1] * dimensions, [2] * dimensions]
    plan |= {"slice_axis": 2 if dimensions == 2 else None, "patch_size": [16, 16, 8][:dimensions], "batch_size": 4}
    plan_file.write_text(json.dumps(plan, indent=2))


def train_until_interrupted(arguments, step_count):
    """Send SIGINT during step `step_count`, as Ctrl-C would. The source run must already be finished."""
    run_step = Engine._step

    def run_step_and_interrupt(engine, stage):
        if engine.position.steps + 1 == step_count:
            signal.raise_signal(signal.SIGINT)
        return run_step(engine, stage)

    with patch.object(Engine, "_step", run_step_and_interrupt), suppress(KeyboardInterrupt):
        daunet.train("Spheres", **arguments, device="cpu")


def generate_workspace(temporary_directory, version_1_directory):
    plan_file = Path("workspace/preprocessed/Spheres/plan.json")
    for seed, (domain, test) in enumerate([("a", False), ("a", True), ("b", False), ("b", True)]):
        directory = temporary_directory / str(seed)
        write_scans(directory, 2 if test else 5, seed, exponent=1 if domain == "a" else 1.7)
        names = {1: "shell", 2: "core"}
        daunet.import_scans("Spheres", domain, directory / "images", directory / "labels", test, label_names=names)
    write_scans(Path("scans"), 2, seed=9, exponent=1)
    daunet.plan_and_preprocess("Spheres")
    shutil.copy(plan_file, "unedited_plan.json")

    # Models that have no run in the workspace: a 3D network, and format version 1.
    Path("models").mkdir()
    write_edited_plan(plan_file, dimensions=3)
    arguments = {"steps": 120, "device": "cpu", "settings": {"learning_rate": 0.02}}
    run = daunet.train("Spheres", "Baseline", "a", output=temporary_directory / "run_3d", **arguments)
    shutil.copy(run.model, "models/version_2_3d.safetensors")
    write_edited_plan(plan_file, dimensions=2)
    old_workspace = shutil.copytree("workspace", temporary_directory / "workspace")
    code = f"import daunet; daunet.train('Spheres', 'Baseline', 'a', output='run', **{arguments})"
    environment = os.environ | {"PYTHONPATH": str(version_1_directory), "DAUNET_WORKSPACE": str(old_workspace)}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=temporary_directory, check=True)
    shutil.copy(temporary_directory / "run/model.safetensors", "models/version_1.safetensors")

    runs = {"finished": {}, "interrupted": {}}
    for name, arguments in FINISHED_RUNS.items():
        run = daunet.train("Spheres", **arguments, device="cpu")
        runs["finished"][name] = {"arguments": arguments, "directory": run.folder.name}
    shutil.copy(run.model, "models/version_2.safetensors")
    daunet.run_benchmark("Spheres", ["FineTuneFirst"], ["a:b"], steps=120, device="cpu")

    for name, (arguments, step_count) in INTERRUPTED_RUNS.items():
        train_until_interrupted(arguments, step_count)
        copy = shutil.copytree("workspace", temporary_directory / name)
        run = daunet.train("Spheres", **arguments, device="cpu", workspace=copy)
        shutil.copytree(run.folder / "predictions", f"expected/resumed/{name}")
        weights = {key: tensor for key, tensor in load_file(run.model).items() if not key.startswith("style.")}
        save_file(weights, f"expected/resumed/{name}/weights.safetensors")
        runs["interrupted"][name] = {"arguments": arguments, "directory": run.folder.name}
    Path("runs.json").write_text(json.dumps(runs, indent=2) + "\n")

    for model in Path("models").iterdir():
        daunet.predict("scans/images", f"predictions/{model.stem}", model, device="cpu")
    daunet.evaluate("predictions/version_2", "scans/labels", "scores.json")

    # Nothing reads the plots and the report back, and they would exceed the size limit.
    for path in [*Path().rglob("curves.png"), *Path("workspace/results/Spheres/benchmark").iterdir()]:
        if path.name != "benchmark.json":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)


if __name__ == "__main__":
    release_directory, version_1_directory = (Path(argument).absolute() for argument in sys.argv[1:])
    assert Path(daunet.__file__).is_relative_to(release_directory), f"Expected daunet from {release_directory}."
    assert not torch.cpu._is_avx512_bf16_supported(), "Expected a CPU that trains in float32."
    os.environ["DAUNET_WORKSPACE"] = "workspace"
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output, chdir(output):
        shutil.copy(release_directory / "documentation/examples/entropy_minimisation.py", ".")
        generate_workspace(Path(scratch), version_1_directory)
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
