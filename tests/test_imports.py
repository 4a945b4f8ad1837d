import importlib
import sys

import pytest

from shoal.support import imports


def test_a_deferred_module_is_imported_at_its_first_use_and_leaves_no_stand_in(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("ANSWER = 42")
    (tmp_path / "hasty_module.py").write_text("import inspect, slow_module; inspect.stack()")
    monkeypatch.syspath_prepend(tmp_path)
    with imports.deferred("slow_module"):
        hasty = importlib.import_module("hasty_module")
    assert "slow_module" not in sys.modules
    assert hasty.slow_module.ANSWER == sys.modules["slow_module"].ANSWER == 42


def test_a_missing_module_is_still_missing():
    with imports.deferred("absent_module"), pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent_module")
