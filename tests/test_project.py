"""What the project says of itself."""

import runpy
import sys
import tomllib

import pytest
import yaml
from support import TESTS

import shoal

ROOT = TESTS.parent


def test_the_version_is_the_same_everywhere():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert shoal.__version__ == declared == yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))["version"]
    assert (ROOT / "CHANGELOG.md").read_text("utf-8").startswith(f"# Changelog\n\n## {declared}\n")


def test_windows_is_told_to_use_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="inside WSL"):
        runpy.run_path(shoal.__file__)
