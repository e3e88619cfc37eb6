"""Each example runs, and given time, learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# The steps of a short run, and a score that a random policy (22, 22 and 0.25) is far from.
RUNS = {
    "dqn_tensorflow.py": (120, 150),
    "actor_critic_jax.py": (60, 150),
    "recurrent_torch.py": (5, 0.9),
}


def scores(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [float(score) for score in re.findall(r"^step \d+: .* ([\d.]+)$", done.stdout, re.M)]


def test_every_example_is_listed():
    assert {path.name for path in EXAMPLES.glob("*.py")} == set(RUNS)
    assert all(name in (EXAMPLES / "README.md").read_text() for name in RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_runs(name):
    assert len(scores(name, f"--steps={RUNS[name][0]}")) == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", RUNS)
def test_learns(name):
    assert max(scores(name)) > RUNS[name][1]
