"""Check that a refactor leaves training unchanged: record every trainer's curves, weights and scores, then compare.

Only the public API is used, so the script runs on any commit. Record and compare on the same CPU.
"""

import argparse
import csv
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from safetensors.numpy import load_file

import daunet

ADAPTATION_TRAINERS = ["FineTune", "FineTuneFirst", "FineTuneLast", "MeanTeacher", "Unlearning", "Adversarial"]
ADAPTATION_TRAINERS += ["SelfTraining", "SourceFree", "Auto"]
RUNS: dict[str, dict[str, Any]] = {
    "Baseline": {"trainer": "Baseline"},
    "Baseline on a fold": {"trainer": "Baseline", "fold": 0},
    **{name: {"trainer": name} for name in ADAPTATION_TRAINERS},
    "Auto without labels": {"trainer": "Auto", "target_labels": 0},
    "cuxart2020": {"trainer": "Adversarial", "recipe": "cuxart2020", "steps": 2},
}
STEP_COUNT = 24
SHAPE = (16, 20, 12)


def write_dataset(directory: Path) -> None:
    """Import two domains of noisy nested spheres, and edit the plan down to a tiny 3D network."""
    for domain_index, domain in enumerate("ab"):
        for index in range(6):
            rng = np.random.default_rng([domain_index, index])
            centre = (np.array(SHAPE) - 1) / 2 + rng.uniform(-1, 1, 3) * [0.2, 2, 1]
            radius = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - centre, axis=-1)
            label = (radius < 5.5).astype(np.uint8) + (radius < 3.5)
            image = (label + 1.0) ** (1 + domain_index) + rng.normal(0, 0.1, SHAPE)
            for kind, array in (("images", image.astype(np.float32)), ("labels", label)):
                (directory / domain / kind).mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(array, np.eye(4)), directory / domain / kind / f"{domain}{index}.nii")
        scans = directory / domain / "images", directory / domain / "labels"
        daunet.import_scans("Spheres", domain, *scans, test_fraction=0.2, workspace=directory)
    daunet.plan_and_preprocess("Spheres", workspace=directory)
    path = directory / "preprocessed/Spheres/plan.json"
    plan = json.loads(path.read_text())
    plan["network"]["widths"] = [8] * len(plan["network"]["widths"])
    path.write_text(json.dumps(plan))


def record_run(workspace: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Train, and return the run's directory name, curves, weight digests and scores."""
    options = {"source": "a", "target": "b", "steps": STEP_COUNT} | options
    run = daunet.train("Spheres", **options, device="cpu", workspace=workspace)
    with (run.folder / "metrics.csv").open(encoding="utf-8") as file:
        curves = [{name: value for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)]
    return {
        "directory": run.folder.name,
        "curves": curves,
        "weights": {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in load_file(run.model).items()},
        "scores": {domain: scores.model_dump(include={"cases"}) for domain, scores in run.scores.items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("reference", type=Path, metavar="FILE.json")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        write_dataset(Path(directory))
        actual = {name: record_run(Path(directory), options) for name, options in RUNS.items()}
    if arguments.action == "record":
        arguments.reference.write_text(json.dumps(actual))
        return 0
    expected = json.loads(arguments.reference.read_text())
    differences = {name: [key for key in run if run[key] != expected[name][key]] for name, run in actual.items()}
    for name, keys in differences.items():
        print(f"{name}: {'differs in ' + ', '.join(keys) if keys else 'identical'}")
    return int(any(differences.values()))


if __name__ == "__main__":
    sys.exit(main())
