"""Runs the examples of the README and of docs/, each page from top to bottom."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import dm_env
import numpy as np
import pytest

import replaysvc
from tests.harness import running_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONFIG = ROOT / "examples" / "replay.yaml"
# A comment before a block may make it a file, or say where else it is tested.
BLOCK = re.compile(r"^(?:<!-- (.*?) -->\n+)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def address():
    with running_server(CONFIG) as server, replaysvc.connect(server.address, 60) as replay:
        rng = np.random.default_rng(0)
        for table in replay.tables():
            with replay.adder(table) as adder:
                for length in range(100, 132):
                    adder.add_first(dm_env.restart(rng.random(17)))
                    for t in range(length):
                        make = dm_env.termination if t == length - 1 else dm_env.transition
                        adder.add(rng.random(6), make(1.0, rng.random(17)))
        yield server.address


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, address, tmp_path):
    shutil.copy(CONFIG, tmp_path)
    script = []
    for note, language, code in BLOCK.findall(page.read_text()):
        if note.startswith("file: "):
            (tmp_path / note.removeprefix("file: ")).write_text(code)
        elif language == "python" and not note:
            script.append(code.replace("localhost:8000", address))
        if language == "yaml" and re.search("^tables:", code, re.MULTILINE):
            (tmp_path / "example.yaml").write_text(code)
            assert replaysvc.load_config(tmp_path / "example.yaml").tables
    (tmp_path / "page.py").write_text("\n".join(script))
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda p: str(p.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]
