import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS

ROOT = TESTS.parent
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def apply(diff, file):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
    assert file.read_text().count(old) == 1, diff
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    PAGES if os.environ.get("SHOAL_ALL_DOCS") else ["docs/recording.md", "docs/extending.md"],
)
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    """Two tutorials always, and with `make docs` every page."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {key: value for key, value in os.environ.items() if key not in ("JAX_NUM_CPU_DEVICES", "SHOAL_TRUST")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    for language, code in re.findall(r"```(bash|python|diff)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if language == "diff":
            apply(code, tmp_path / "mine.py")
            continue
        command = ["bash", "-ec", code] if language == "bash" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


def test_the_settings_reference_is_current():
    generated = subprocess.run([sys.executable, ROOT / "docs/reference.py"], capture_output=True, check=True).stdout
    assert generated == (ROOT / "docs/settings.md").read_bytes(), "run: make reference"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text("utf-8")):
        assert ((ROOT / page).parent / target).exists(), target
