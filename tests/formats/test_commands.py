"""What the commands say before they need a format's library, and without it."""

import os

import pytest

from tests.harness import cli


@pytest.mark.parametrize(
    "extra, library", [("minari", "minari"), ("rlds", "tensorflow"), ("lerobot", "pyarrow")]
)
def test_a_missing_library_is_named_with_its_extra(extra, library, tmp_path):
    (tmp_path / f"{library}.py").write_text("raise ImportError('not here')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    name = f"{extra}:d-v0"
    done = cli("init", "--dataset", name, "-o", "-", env=os.environ | {"PYTHONPATH": path})
    assert done.stderr == f'error: {name} needs `pip install "replaysvc[{extra}]"`: not here\n'
    assert (done.returncode, done.stdout) == (1, "")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["init"], "either --env, or --dataset"),
        (["init", "--env", "CartPole-v1", "--dataset", "minari:d-v0"], "either --env, or"),
        (["export", "data", "d-v0", "--table", "demos"], "expected minari:ID, rlds:DIR or"),
    ],
)
def test_bad_usage(arguments, message, tmp_path):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
