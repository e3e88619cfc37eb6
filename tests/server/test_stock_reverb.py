"""Stock Reverb's clients, servers and checkpoints."""

import json
import shutil

import pytest

from replaysvc.checkpoints.reading import newest_checkpoint
from tests.harness import PATIENCE, cli, numbers

pytestmark = pytest.mark.reverb


@pytest.fixture(scope="module")
def reverb():
    import reverb

    return reverb


def stock_table(reverb):
    import tensorflow as tf

    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    signature = tf.TensorSpec([], tf.int64)
    return reverb.Table("t", selectors.Uniform(), selectors.Fifo(), 9, limiter, signature=signature)


def write(writer, value, priority=1.0):
    writer.append({"value": value})
    writer.create_item("t", priority, writer.history["value"][-1])
    writer.flush(timeout_ms=2 * PATIENCE * 1000)


def values(client, count):
    return [int(sample.data[0]) for sample in client.sample("t", count, emit_timesteps=False)]


@pytest.fixture(scope="module")
def stock(reverb, tmp_path_factory):
    """The address of a stock server that holds 0 to 4, and its folder of checkpoints."""
    root = tmp_path_factory.mktemp("stock")
    checkpointer = reverb.checkpointers.DefaultCheckpointer(str(root))
    server = reverb.Server([stock_table(reverb)], checkpointer=checkpointer)
    client = server.localhost_client()
    with client.trajectory_writer(1) as writer:
        for value in range(5):
            write(writer, value)
    client.checkpoint()
    yield f"localhost:{server.port}", root
    server.stop()


def test_status_of_a_stock_server(stock):
    report = json.loads(cli("status", stock[0], "--json").stdout)
    assert (report["server"], report["tables"]["t"]["size"]) == (None, 5)
    assert "a stock Reverb server" in cli("status", stock[0]).stdout


def test_a_stock_checkpoint_seeds_a_server_and_ours_loads_in_stock_reverb(reverb, stock, server):
    server.start({"t": numbers(3, queue=True)}, "--seed-from", stock[1])
    assert values(reverb.Client(server.address), 1) == [2]
    server.stop()
    ours = str(newest_checkpoint(server.data).path)
    empty = str(server.data.with_name("empty"))
    checkpointer = reverb.checkpointers.DefaultCheckpointer(empty, fallback_checkpoint_path=ours)
    back = reverb.Server([stock_table(reverb)], checkpointer=checkpointer)
    assert values(back.localhost_client(), 2) == [3, 4]
    back.stop()


def test_a_data_directory_that_stock_reverb_used_is_not_taken_for_empty(stock, server):
    shutil.copytree(stock[1], server.data)
    wrong = {"t": {"signature": {"shape": [], "dtype": "float32"}, "max_size": 9}}
    assert "was int64[], is now float32[]" in server.refusal(wrong)[1]
    assert server.start({"t": numbers()}).view().tables["t"].size == 5


def test_a_damaged_stock_checkpoint_is_refused(stock, server, tmp_path):
    seed = shutil.copytree(newest_checkpoint(stock[1]).path, tmp_path / "seed")
    (seed / "chunks.tfrecord").write_bytes(b"")
    code, error = server.refusal({"t": numbers()}, "--seed-from", seed)
    assert (code, "chunks.tfrecord is cut short" in error) == (1, True)


@pytest.mark.slow
def test_a_writer_that_keeps_resending_a_bad_priority_is_told_so(reverb, server):
    server.start({"t": numbers(sampler={"prioritized": 1})})
    writer = reverb.Client(server.address).trajectory_writer(1)
    write(writer, 1)
    with pytest.raises(ValueError, match="table 't' cannot take the priority -1"):
        write(writer, 2, -1.0)
    server.wait_for_event("serving", len(server.events("repairing")) + 1)
    assert set(values(reverb.Client(server.address), 50)) == {1, 2}
    assert not server.events("data_lost")
