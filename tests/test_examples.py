"""Each example runs, and given time, learns."""

import contextlib
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployment.hosts import SERVER_IP, on_host, two_hosts

EXAMPLES = Path(__file__).parents[1] / "examples"
# The steps of a short run, and a score that is far from random play's (see the README there).
RUNS = {
    "dqn_tensorflow.py": (120, 150),
    "actor_critic_jax.py": (60, 150),
    "recurrent_torch.py": (5, 0.9),
    "sac_torch.py": (300, -400),
    "dqn_torch.py": (300, 150),
    "dqn_distributed_torch.py": (200, 150),
    "hindsight_torch.py": (5, 0.5),
    "prioritized_dqn_sb3.py": (300, 100),
    "apex_torch.py": (5, 150),
}
IN_CI = (
    "dqn_tensorflow.py",
    "actor_critic_jax.py",
    "dqn_distributed_torch.py",
)  # one of each framework


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output_of(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def scores(name, *arguments):
    found = re.findall(r"^step \d+: .* (-?[\d.]+)$", output_of(name, *arguments), re.M)
    return [float(score) for score in found]


def test_every_example_is_listed():
    assert {path.name for path in EXAMPLES.glob("*.py")} == set(RUNS)
    assert all(name in (EXAMPLES / "README.md").read_text() for name in RUNS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in RUNS]
)
def test_runs(name):
    assert len(scores(name, f"--steps={RUNS[name][0]}")) == 1


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("sac_torch.py", 1030),
        ("dqn_torch.py", 1100),
        ("hindsight_torch.py", 20),
        pytest.param("prioritized_dqn_sb3.py", 1100, marks=pytest.mark.slow),
    ],
)
def test_two_runs_with_one_seed_give_the_same_weights(name, steps, tmp_path_factory, monkeypatch):
    torch = pytest.importorskip("torch")
    if "sb3" in name:
        pytest.importorskip("stable_baselines3")
    train = runpy.run_path(str(EXAMPLES / name))["train"]

    def weights(steps):
        monkeypatch.chdir(tmp_path_factory.mktemp("run"))
        return torch.nn.utils.parameters_to_vector(train(steps, seed=0).parameters())

    first = weights(steps)
    assert torch.equal(first, weights(steps))
    assert not torch.equal(first, weights(0))


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        signal.SIGKILL,
    ],
    ids=lambda ending: ending.name,
)
def test_sac_resumes_with_its_replay_and_networks(ending):
    import torch

    command = [sys.executable, EXAMPLES / "sac_torch.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first_save = process.stdout.readline()
        process.send_signal(ending)
        process.communicate()
    assert first_save.startswith("step 1000:")
    assert process.returncode == (-ending if ending == signal.SIGKILL else 0)
    before = torch.load("runs/sac/agent.pt")

    # With another seed, networks that were not loaded would be far from the saved ones.
    output = output_of("sac_torch.py", f"--steps={before['step'] + 5}", "--seed=1")
    step, size = map(int, re.match(r"resuming at step (\d+), with (\d+)", output).groups())
    assert step == before["step"]
    assert size >= step
    after = torch.load("runs/sac/agent.pt")
    assert after["optimizer"]["state"][0]["step"] == step + 5 - 1000
    moves = [(after["agent"][key] - old).abs().max() for key, old in before["agent"].items()]
    assert 0 < max(moves) < 0.03


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", RUNS)
def test_learns(name):
    assert max(scores(name)) > RUNS[name][1]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_plain_replay_does_not_learn_what_hindsight_does():
    assert max(scores("hindsight_torch.py", "--plain")) < 0.05


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_apex_learns_across_hosts_while_an_actor_is_killed_and_the_server_restarted(server):
    server.file = EXAMPLES / "apex_torch.yaml"
    with two_hosts() as (centre, edge), contextlib.ExitStack() as stack:

        def start(host, *arguments):
            command = [sys.executable, EXAMPLES / "apex_torch.py", *map(str, arguments)]
            command += ["--address", f"{SERVER_IP}:{server.port}"]
            with on_host(host):
                process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        with on_host(centre):
            server.start(None, "--listen", "all")
        actors = [start(edge, "--actor", number) for number in range(3)]
        learner, reports = start(centre), []
        for line in learner.stdout:
            step, count, _, score = map(int, re.findall(r"\d+", line))
            reports.append((count, score))
            if step == 500:
                actors.pop().kill()
            if step == 1000:
                server.stop()
                with on_host(centre):
                    server.start(None, "--listen", "all")
        assert learner.wait() == 0
        assert [actor.poll() for actor in actors] == [None, None]
    assert (reports[0][0], reports[-1][0]) == (3, 2)
    assert max(score for _, score in reports[3:]) > 150 > reports[0][1]
