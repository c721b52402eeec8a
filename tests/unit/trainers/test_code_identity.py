import importlib
import sys
from types import ModuleType

import pytest

from daunet import BaseTrainer
from daunet.trainers.code_identity import compute_code_digest
from daunet.trainers.registry import find_trainer

SOURCE = """
from daunet import BaseTrainer
SCALE = 1
OPTIONS = {"weight": 2}
def get_offset(): return 3
class Custom(BaseTrainer):
    factor = 4
    @staticmethod
    def get_power(): return 5
    def loss(self, step): return SCALE * OPTIONS["weight"] * self.factor ** self.get_power() + get_offset()
"""


@pytest.mark.parametrize("digit", "12345")
def test_digest_covers_notebook_definitions(monkeypatch, digit):
    def run_cell(source):
        monkeypatch.setitem(sys.modules, "notebook", module := ModuleType("notebook"))
        exec(source, vars(module))
        return compute_code_digest(module.Custom)

    assert run_cell(SOURCE) == run_cell(SOURCE) != run_cell(SOURCE.replace(digit, "99"))


def test_digest_covers_closure_values():
    def create_trainer(weight):
        class Weighted(BaseTrainer):
            def loss(self, step):
                return weight * super().loss(step)

        return Weighted

    first, repeated, other = (compute_code_digest(create_trainer(weight)) for weight in (1.0, 1.0, 0.5))
    assert first == repeated != other


@pytest.mark.parametrize("digit", "13")
def test_module_edited_without_reload_has_its_own_digest(tmp_path, monkeypatch, digit):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"edited{digit}.py"
    path.write_text(SOURCE)
    module = importlib.import_module(path.stem)
    path.write_text(SOURCE.replace(digit, "99"))
    stale = compute_code_digest(module.Custom)
    assert stale != compute_code_digest(importlib.reload(module).Custom)


def test_loading_a_trainer_executes_no_module_that_it_does_not_import(tmp_path):
    (tmp_path / "sweep.py").write_text("raise SystemExit('executed')")
    (tmp_path / "custom.py").write_text(SOURCE + "if __name__ == '__main__':\n    import sweep\n")
    assert find_trainer(f"{tmp_path}/custom.py:Custom").factor == 4
