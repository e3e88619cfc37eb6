"""Runs the examples of the README and of docs/, each page from top to bottom."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import dm_env
import numpy as np
import pytest

import replaysvc
from tests.harness import running_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples" / "README.md"]
CONFIG = ROOT / "examples" / "replay.yaml"
FENCE = re.compile(r"^(?:<!-- (.*?) -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
# A comment before a block may make it a file, or leave it to the tests that need Acme.
FILE, ELSEWHERE = "file: ", "tested in tests/acme"
# Or to those that need Minari, which needs NumPy 2.
WITH_MINARI = "tested in tests/formats"


class Block(NamedTuple):
    note: str
    language: str
    code: str


def blocks_of(page):
    return [Block(*found) for found in FENCE.findall(page.read_text("utf-8"))]


def examples_of(page):
    """The Python that this file runs."""
    ours = (x for x in blocks_of(page) if x.note not in (ELSEWHERE, WITH_MINARI))
    return [x.code for x in ours if x.language == "python"]


def each_of(pages):
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def run_python(folder, *arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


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


@each_of([page for page in PAGES if examples_of(page)])
def test_the_examples_run(page, address, tmp_path):
    if page.name == "sb3.md":
        pytest.importorskip("stable_baselines3")
    shutil.copy(CONFIG, tmp_path)
    for note, _, code in blocks_of(page):
        if note.startswith(FILE):
            (tmp_path / note.removeprefix(FILE)).write_text(code, "utf-8")
    examples = [code.replace("localhost:8000", address) for code in examples_of(page)]
    script = "".join(f"{code}\nprint('<example ran>')\n" for code in examples)
    (tmp_path / "page.py").write_text(script, "utf-8")
    assert run_python(tmp_path, "page.py").count("<example ran>") == len(examples)

    # A script only defines a test.
    if tests := [code for code in examples if re.search("^def test_", code, re.MULTILINE)]:
        (tmp_path / "test_page.py").write_text("\n".join(tests), "utf-8")
        assert " passed" in run_python(tmp_path, "-m", "pytest", "-q", "test_page.py")


@each_of(PAGES)
def test_no_python_escapes_the_tests(page):
    blocks = blocks_of(page)
    fences = re.findall(r"^\s*(?:```|~~~)", page.read_text("utf-8"), re.MULTILINE)
    assert len(fences) == 2 * len(blocks), "start each fence with ``` in the first column"
    for _, language, code in blocks:
        assert language in ("python", "yaml", "sh", "diff", "json", "toml", "")
        if not language:
            assert not re.search(r"^(from \S+ )?import \w", code, re.MULTILINE), code


@pytest.mark.reverb
def test_the_blocks_that_are_left_to_the_acme_tests_are_run_there():
    from tests.acme import page as read_blocks

    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests" / "acme").glob("*.py"))
    names = re.findall(r"[A-Z_]{2,}", " ".join(re.findall(r"\brun\(([^()]*)\)", source)))
    left = {x.code for page in PAGES for x in blocks_of(page) if x.note == ELSEWHERE}
    assert left
    assert left <= {getattr(read_blocks, name, None) for name in names}


def test_only_the_page_that_the_minari_tests_run_leaves_blocks_to_them():
    pages = {page.name for page in PAGES for x in blocks_of(page) if x.note == WITH_MINARI}
    assert pages <= {"importing.md"}


def whole_files(page):
    found = [x.code for x in blocks_of(page) if x.language == "yaml"]
    return [code for code in found if re.search("^tables:", code, re.MULTILINE)]


@each_of([page for page in PAGES if whole_files(page)])
def test_the_configurations_load(page, tmp_path):
    for code in whole_files(page):
        (tmp_path / "example.yaml").write_text(code, "utf-8")
        assert replaysvc.load_config(tmp_path / "example.yaml").tables


@each_of(PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]
