import importlib
import sys

import pytest

from shoal.support import libraries


def test_a_deferred_package_runs_at_its_first_use_and_its_submodules_do_not_wait(tmp_path, monkeypatch):
    (tmp_path / "slow_package").mkdir()
    (tmp_path / "slow_package/__init__.py").write_text("from slow_package.heavy import ANSWER")
    (tmp_path / "slow_package/heavy.py").write_text("ANSWER = 42")
    (tmp_path / "slow_package/light.py").write_text("HINT = 6")
    (tmp_path / "hasty_module.py").write_text("import inspect, slow_package.light; inspect.stack()")
    monkeypatch.syspath_prepend(tmp_path)
    with libraries.deferred("slow_package"):
        hasty = importlib.import_module("hasty_module")
    assert hasty.slow_package.light.HINT == 6 and "slow_package.heavy" not in sys.modules
    assert hasty.slow_package.ANSWER == 42 and "ANSWER" in dir(sys.modules["slow_package"])
    with pytest.raises(AttributeError):
        _ = hasty.slow_package.QUESTION


def test_a_missing_module_is_still_missing():
    with libraries.deferred("absent_module"), pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent_module")
