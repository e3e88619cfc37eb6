"""replaysvc demo, run as a user runs it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from replaysvc.demo.catch import Catch
from tests.harness import eventually

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, "-m", "replaysvc", "demo"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def final_catch_rate(command, **options):
    done = subprocess.run(command, **PIPES, **options)
    assert (done.returncode, done.stderr) == (0, "")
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


def test_without_the_server_extra_it_says_so_in_one_line():
    script = "import sys; sys.modules['reverb'] = None; from replaysvc.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "demo"], **PIPES)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "[server]" in done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_learns_when_installed_outside_the_checkout(source, tmp_path):
    def uv(*arguments):
        subprocess.run([sys.executable, "-m", "uv", *arguments], cwd=tmp_path, check=True)

    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", f"replaysvc[server] @ {url}")
    assert final_catch_rate([tmp_path / "venv/bin/replaysvc", "demo"], cwd=tmp_path) >= 90
