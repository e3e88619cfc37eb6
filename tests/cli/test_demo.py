"""replaysvc demo, run as a user runs it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from replaysvc.demo.catch import Catch
from replaysvc.demo.network import initial_weights, loss_gradient, q_values
from tests.harness import eventually

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, "-m", "replaysvc", "demo"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def final_catch_rate(command, **options):
    done = subprocess.run(command, **PIPES, **options)
    noise = re.sub(r"(?m)^replaysvc: (the engine|downloading) .*\n", "", done.stderr)
    assert (done.returncode, noise) == (0, "")
    assert "\x1b" not in done.stdout
    return int(re.search(r"of the balls to (\d+)%", done.stdout)[1])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_game_follows_the_dm_env_contract():
    env = Catch(seed=0)
    timesteps = [env.step(1) for _ in range(10)]
    assert [int(timestep.step_type) for timestep in timesteps] == [0, *[1] * 7, 2, 0]
    for timestep in timesteps:
        env.observation_spec().validate(timestep.observation)


@pytest.mark.slow
def test_a_short_run_learns_something_and_makes_no_noise():
    assert final_catch_rate([*DEMO, "--steps", "1200"]) > 30  # Standing still catches 1 in 9.


def test_ctrl_c_leaves_no_traceback_and_no_process():
    command = [*DEMO, "--steps", "1000000"]
    with subprocess.Popen(command, **PIPES, start_new_session=True) as demo:
        try:
            assert any(line.startswith("step") for line in demo.stdout)
            children = psutil.Process(demo.pid).children(recursive=True)
            os.killpg(demo.pid, signal.SIGINT)
            _, errors = demo.communicate(timeout=90)
        finally:
            demo.kill()
    assert (demo.returncode, errors) == (130, "")
    assert len(children) >= 4
    # multiprocessing's resource tracker ends only after its parent has.
    eventually(lambda: all(map(has_ended, children)), seconds=5)


def test_the_gradient_matches_finite_differences():
    random, weights = np.random.default_rng(0), initial_weights(0).astype(np.float64)
    boards, targets = random.random((5, 10, 9)), random.random(5)
    actions, step = random.integers(3, size=5), random.normal(0, 1e-7, len(weights))

    def loss(weights):
        return np.mean((q_values(weights, boards)[range(5), actions] - targets) ** 2)

    change = (loss(weights + step) - loss(weights - step)) / 2
    assert loss_gradient(weights, boards, actions, targets) @ step == pytest.approx(change, 1e-5)


def test_on_another_system_it_points_to_the_container_in_one_line():
    script = "import platform; platform.machine = str; from replaysvc.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "demo"], **PIPES)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "container" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("source", "version", "extra"),
    [
        ("wheel", "3.13", ""),
        ("git", "3.13", ""),
        ("wheel", "3.10", ""),
        ("git", "3.11", "[server]"),
    ],
)
def test_it_learns_when_installed_outside_the_checkout(source, version, extra, tmp_path):
    def uv(*arguments):
        subprocess.run([sys.executable, "-m", "uv", *arguments], cwd=tmp_path, check=True)

    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    python = subprocess.check_output([ROOT / ".ci/find-python", version], cwd=ROOT, text=True)
    uv("venv", "--python", python.strip(), "venv")
    uv("pip", "install", "--python", "venv/bin/python", f"replaysvc{extra} @ {url}")
    engine = tmp_path / "engine"
    environment = os.environ | {"REPLAYSVC_ENGINE_DIR": str(engine), "PYTHONPATH": ""}
    demo = [tmp_path / "venv/bin/replaysvc", "demo"]
    assert final_catch_rate(demo, cwd=tmp_path, env=environment) >= 90
    assert engine.exists() == (not extra)
