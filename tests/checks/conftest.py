"""One server of ours and one of stock Reverb, each with a checkpoint, shared by all these tests."""

import sys
import types

import numpy as np
import pytest

import replaysvc
from replaysvc.cli import main
from tests.checks.tables import CONFIG, fill


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """Tests may add only to the tables called `copied_...`."""
    folder = tmp_path_factory.mktemp("data")
    with (
        replaysvc.serve(CONFIG, data_dir=folder, checkpoint_every=0) as server,
        replaysvc.connect(server.address, timeout=60) as replay,
    ):
        fill(replay)
        replay.checkpoint()
        yield types.SimpleNamespace(address=server.address, replay=replay, folder=folder)


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    import reverb
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("stock")
    signature = {"name": tf.TensorSpec((), tf.string), "x": tf.TensorSpec((2,), tf.float32)}
    signatures = {"typed": signature, "untyped": None, "misfits": tf.TensorSpec((3,), tf.int8)}
    server = reverb.Server(
        [reverb.Table.queue(name, 50, signature=spec) for name, spec in signatures.items()],
        checkpointer=reverb.checkpointers.DefaultCheckpointer(str(folder)),
    )
    client = reverb.Client(f"localhost:{server.port}")
    with client.trajectory_writer(2, validate_items=False) as writer:
        for number in range(5):
            writer.append({"name": f"item {number}", "x": np.float32([number, np.nan])})
            last = {key: column[-1] for key, column in writer.history.items()}
            writer.create_item("typed", 1.0, last)
            writer.create_item("untyped", 1.0, writer.history["x"][-min(number + 1, 2) :])
        writer.create_item("misfits", 1.0, last["x"])
    client.checkpoint()
    yield types.SimpleNamespace(address=f"localhost:{server.port}", folder=folder)
    server.stop()


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["replaysvc", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=ending.value.code or 0, out=out, err=err)

    return run
