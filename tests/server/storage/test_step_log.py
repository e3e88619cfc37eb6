"""A step table's log on the disk: through crashes, damage, backups and upgrades."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import dm_env
import numpy as np
import pytest
import yaml

import replaysvc
from replaysvc import ReplayTimeout, SpecError, views
from replaysvc.checkpoints import log_files
from replaysvc.steps import encoding
from replaysvc.steps.block import Block, Layout
from replaysvc.steps.log_records import Header, Kind
from replaysvc.wire.control import step_log
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import Wait
from tests.datasets.step_tables.oracle import COUNTED, add_counted
from tests.datasets.step_tables.playing import add_open, held, table, tick, vector_adder
from tests.disk import Disk
from tests.harness import cli, eventually
from tests.model import ONE_STEP, leaf

TABLES = {"steps": table()}
# Each must open in every later release. Three environments took 17 steps each, with episodes of 5,
# 1 and 9. Some steps are in the checkpoint, and the others in the journal.
RELEASE_0_2 = Path(__file__).with_name("release_0_2")
LOG_FORMAT_1 = Path(__file__).with_name("log_format_1")


def connect(server):
    return replaysvc.connect(server.address, 30)


def store(server, lengths, first=0):
    with connect(server) as replay, replay.adder("steps") as adder:
        return add_counted(adder, first, lengths, flush=True)


def served(server):
    with connect(server) as replay:
        steps = held(replay.buffer("steps"))
        assert replay.tables()["steps"].size == len(steps)
    return steps


def saved(folder):
    with replaysvc.open_checkpoint(folder) as checkpoint:
        return [n for _, data in checkpoint.batches("steps", 1000) for n in data.action.tolist()]


def files(folder):
    return sorted(log_files.files_in(folder))


def test_a_checkpoint_has_all_that_open_adders_hold(server):
    server.start({**TABLES, "items": {**ONE_STEP, "environment": COUNTED, "max_size": 10_000}})
    with (
        connect(server) as replay,
        vector_adder(replay, ["steps", "items"], 64, max_delay=1000) as adder,
    ):
        for t in range(60):
            tick(adder, 64, t)
        with replaysvc.open_checkpoint(replay.checkpoint()) as checkpoint:
            assert [checkpoint.tables[name].size for name in ("steps", "items")] == [3840] * 2


def test_a_pass_goes_episode_by_episode(server):
    server.start(TABLES)
    with connect(server) as replay, vector_adder(replay, "steps", 8) as adder:
        now, lengths = np.arange(8) * 10_000, np.array([2, 4, 5, 6, 15, 2, 3, 4]) * 2
        adder.add_first(now)
        for t in range(1, 140):
            ended = t % lengths == 0
            adder.add(
                now + t - 1, now + t, np.ones(8), ended, ended & False, {"final_obs": now + t}
            )
    server.stop()
    expected = int(np.ceil(139 / lengths).sum())
    assert "1,112 of 100,000 steps" in (text := cli("inspect", server.data).stdout)
    assert f"{expected} episodes" in text
    steps = np.array(saved(server.data))
    is_first = steps % 10_000 % lengths[steps // 10_000] == 0
    assert (is_first.sum(), len(steps)) == (expected, 1112)
    assert (np.diff(steps)[~is_first[1:]] == 1).all()


@pytest.mark.parametrize("fault", ["power", "kill", "engine", "stop"])
def test_each_flushed_step_reaches_a_learner_once_across_a_restart(server, fault):
    disk = Disk(server)
    server.start(TABLES)
    with connect(server) as replay, replay.adder("steps") as adder:
        buffer = replay.buffer("steps")
        add_counted(adder, 0, [30], flush=True)
        replay.checkpoint()
        add_counted(adder, 30, [30], flush=True)
        add_open(adder, 60, 30)
        {
            "power": disk.cut_power,
            "kill": server.kill,
            "engine": server.crash_engine,
            "stop": server.stop,
        }[fault]()
        assert fault == "engine" or saved(server.data)[:60] == list(range(60))
        if fault != "engine":
            server.start()
        adder.flush()
        buffer.sync()
        assert held(buffer) == served(server) == list(range(90))
        assert [episode.length for episode in buffer.episodes()] == [30] * 3
        assert adder.stats().items_maybe_lost == buffer.steps_missed == 0


def test_updates_deletions_and_clears_outlast_a_power_cut(server):
    disk = Disk(server)
    server.start(TABLES)
    store(server, [5])
    with connect(server) as replay:
        replay.checkpoint()
        replay.clear("steps")
        store(server, [3, 3], 100)
        first, second = replay.buffer("steps").episodes()
        replay.delete("steps", first.keys)
        replay.update("steps", second.keys[:1], reward=[7.0])
    disk.cut_power()
    with replaysvc.open_checkpoint(server.data) as checkpoint:
        assert next(checkpoint.batches("steps", 9)).data.reward.tolist() == [7, 1, 1]
    assert served(server.start()) == [103, 104, 105]


def test_a_full_disk_holds_writers_back_and_loses_nothing(server):
    disk = Disk(server)
    server.start(TABLES)
    store(server, [10])
    with connect(server) as replay, replay.adder("steps") as adder:
        disk.set("full")
        add_counted(adder, 10, [10])
        with pytest.raises(ReplayTimeout, match=r"cannot be written .*No space left"):
            adder.flush(2)
        assert served(server) == list(range(10))
        disk.set("full", False)
    disk.cut_power()
    assert served(server.start()) == list(range(20))


def test_a_dead_actor_leaves_a_truncated_episode(server):
    server.start(TABLES)
    script = (
        "import os, sys, replaysvc; from tests.datasets.step_tables.playing import add_open;"
        "adder = replaysvc.connect(sys.argv[1]).adder('steps'); add_open(adder, 0, 4);"
        "adder.flush(); os._exit(1)"
    )
    with connect(server) as replay, replay.adder("steps") as living:
        add_open(living, 100, 2)
        living.flush()
        subprocess.run([sys.executable, "-c", script, server.address], check=False)
        buffer = replay.buffer("steps")
        assert not buffer.can_sample(view=views.NStep(5, 1))
        eventually(lambda: buffer.can_sample(view=views.NStep(5, 1)))
        assert [episode.ending for episode in buffer.episodes()] == ["open", "truncated"]
        assert set(buffer.sample(99, view=views.NStep(5, 1)).data.next_observation) == {4}


def fill_files(server, ticks):
    with connect(server) as replay, vector_adder(replay, "steps", 4000) as adder:
        for t in range(ticks):
            tick(adder, 4000, t)
            adder.flush()


def test_the_disk_holds_little_more_than_the_table_and_a_checkpoint_only_what_is_new(server):
    server.start({"steps": table(80_000)})
    fill_files(server, 100)
    first = files(Path(server.checkpoint().result))
    store(server, [800], 10**9)
    second = files(Path(server.checkpoint().result))
    sizes = {path.stat().st_ino: path.stat().st_size for path in first}
    assert sum(sizes.values()) < 80_000 * 60 + (3 << 20)
    assert sum(x.stat().st_size for x in second if x.stat().st_ino not in sizes) < 40_000
    assert [path.name for path in files(server.data / "journal")] == [path.name for path in second]
    server.stop()
    # A larger table does not bring evicted steps back.
    assert len(served(server.start({"steps": table(200_000)}))) == 80_000
    assert not server.events("journal_loss")


@pytest.mark.parametrize("damage", ["record", "header", "tail"])
def test_damage_loses_only_what_it_hit_and_says_so(server, damage):
    server.start(TABLES)
    store(server, [10] * 3)
    server.checkpoint()
    store(server, [10] * 3, 30)
    server.stop()
    path = files(server.data / "journal")[damage == "tail"]
    ends = [end for _, end in log_files.read_records(path)]
    if damage == "tail":
        os.truncate(path, ends[1] + 5)
    else:
        with path.open("r+b") as file:
            file.seek(ends[1] - 9 if damage == "record" else 60)
            file.write(b"damage")
    lost = {"record": range(10, 20), "header": range(30), "tail": range(50, 60)}[damage]
    expected = [n for n in range(60) if n not in lost]
    with replaysvc.open_checkpoint(server.data) as checkpoint:
        assert f"{len(lost)} steps are lost" in checkpoint.journal_losses[-1]
    assert saved(server.data) == served(server.start()) == expected
    assert f"{len(lost)} steps are lost" in server.events("journal_loss")[-1]["message"]
    store(server, [5], 60)
    server.stop()
    assert served(server.start()) == [*expected, *range(60, 65)]


def test_a_copied_checkpoint_is_a_backup_and_a_learner_that_was_further_goes_on(server, tmp_path):
    server.start(TABLES)
    store(server, [10])
    backup = shutil.copytree(server.checkpoint().result, tmp_path / "backup")
    with connect(server) as replay:
        buffer = replay.buffer("steps")
        store(server, [10], 10)
        assert len(buffer) == 20
        server.stop()
        shutil.rmtree(server.data)
        server.start(None, "--seed-from", backup)
        store(server, [2] * 5, 100)
        buffer.sync()
        assert held(buffer) == [*range(20), *range(100, 110)]
    server.wait_for_event("checkpoint")
    shutil.rmtree(backup)
    server.kill()
    assert served(server.start()) == [*range(10), *range(100, 110)]


@pytest.mark.parametrize("flags", [[], ["--no-journal"]])
def test_another_type_of_step_needs_leave_to_discard(server, flags):
    server.start(TABLES, *flags)
    store(server, [10])
    server.kill()
    changed = {"steps": table(extras={"more": leaf()})}
    assert "--allow-discard steps" in server.refusal(changed, *flags)[1]
    server.start(changed, "--allow-discard", "steps", *flags).kill()
    assert served(server.start(None, *flags)) == []


def test_with_no_data_directory_steps_outlast_an_engine(server):
    server.start(TABLES, keep=False)
    store(server, [10])
    server.crash_engine()
    assert served(server) == list(range(10))
    assert server.events("data_lost")[0]["message"].endswith("except for the step tables")


def block_bytes(writer, **changes):
    block = Block(
        spans=np.array([[writer, 1]]),
        run=np.zeros(1, np.int32),
        columns=[np.array([7]), np.array([7]), np.ones(1, "f4"), np.ones(1, "f4")],
        environment=np.zeros(1, int),
        previous=np.zeros(1, int),
        starts_episode=np.ones(1, bool),
        last_rows=[np.array([8])],
    )
    return encoding.encode(block._replace(**changes))


def test_a_malformed_record_is_refused_with_its_cause_and_harms_nobody(server):
    server.start(TABLES)
    writer, random = 1 << 50, np.random.default_rng(0)

    def submit(payload, name="steps", kind=Kind.STEPS):
        header = Header(kind, True, 1, 1, writer, 1)
        with contextlib.closing(Connection(server.address)) as connection:
            step_log.submit(connection, name, writer, header.pack() + payload(writer), Wait("", 30))

    cases = [
        ("cut short", lambda _: b""),
        ("do not add up", lambda x: block_bytes(x) + b"!"),
        ("its last observation is not int64", lambda x: block_bytes(x, last_rows=[np.zeros(3)])),
        ("run does not exist", lambda x: block_bytes(x, run=np.array([-1], np.int32))),
        ("not those that its header gives", lambda x: block_bytes(x - 1)),
        ("more environments", lambda x: block_bytes(x, environment=np.array([1]))),
        ("does not name step tables", block_bytes, "other"),
        ("unknown kind", block_bytes, "steps", 99),
        ("does not start with keys", lambda _: encoding.join([b"key"]), "steps", Kind.UPDATE),
    ]
    with connect(server) as replay:
        buffer = replay.buffer("steps")
        for cause, *arguments in cases:
            writer += 1 << 41
            with pytest.raises(SpecError, match=cause):
                submit(*arguments)
        assert len(buffer) == 0

        def mutated(writer):
            content = bytearray(block_bytes(writer))
            content[random.integers(len(content))] = random.integers(256)
            return bytes(content)

        for _ in range(150):
            writer += 1 << 41
            with contextlib.suppress(SpecError):
                submit(mutated)
        store(server, [3], 100)
        assert len(buffer) == replay.tables()["steps"].size > 3
        assert buffer.episodes()[-1].length == 3
    assert not server.events("repairing")


def test_a_block_that_would_expand_past_the_limit_is_refused_before_it_does():
    wide = replaysvc.Config(tables={"t": table(extras={"x": leaf(1 << 20)})}).tables["t"]
    steps = np.zeros(1000, np.int32)
    columns = [steps.astype(int), steps.astype(int), steps, steps, np.zeros(0)]
    encoded = block_bytes(1, spans=np.array([[1, 1000]]), run=steps, columns=columns)
    with pytest.raises(SpecError, match=r"the limit is 1\.5 GiB"):
        encoding.decode([encoded], Layout(wide.row))


def check_three_environments(batches):
    (data,) = [data for _, data in batches]
    expected = [
        (number := 1000 * env + 100 * (t // n) + t % n, number + min(2, n - t % n, 17 - t))
        for env, n in enumerate([5, 1, 9])
        for t in range(17)
    ]
    later = data.next_observation["wide"][:, 0]
    assert sorted(zip(data.action, later, strict=True)) == sorted(expected)
    for observation, n in ((data.observation, data.action), (data.next_observation, later)):
        assert (observation["frames"] == n[:, None, None] + np.arange(3)).all()
        assert observation["text"].tolist() == [str(each).encode() for each in n]
        assert (observation["wide"][:, 0] == n).all()


@pytest.mark.parametrize("sample", [RELEASE_0_2, LOG_FORMAT_1], ids=lambda path: path.name)
def test_what_each_release_stored_opens_with_every_step(server, sample):
    view = views.NStep(2, 1)
    shutil.copytree(sample, server.data)
    shutil.copyfile(sample / "replay.yaml", server.file)
    for _ in range(2):  # the second time, as this release has stored it
        with replaysvc.open_checkpoint(server.data) as checkpoint:
            check_three_environments(checkpoint.batches("steps", 99, view=view))
        with connect(server.start()) as replay:
            check_three_environments(replay.buffer("steps").scan(99, view=view))
        server.kill()


def test_check_says_that_the_keys_of_segments_can_go():
    result = cli("check", RELEASE_0_2 / "replay.yaml")
    assert result.returncode == 0
    assert "max_window" in result.stdout and "segment" in result.stdout


def test_a_client_that_keeps_step_tables_another_way_is_told_to_upgrade(server):
    """Release 0.2 refuses a declaration with a key that it does not know, and says to upgrade."""
    declared = yaml.safe_load(server.start(TABLES).view().status.declarations["steps"])
    assert declared["steps"] == {"log": 1}


def test_running_clients_keep_to_the_rate_limit_of_a_restarted_server(server):
    def limited(ratio):
        limit = {"min_size": 10, "samples_per_insert": ratio, "error_buffer": 32}
        return {"steps": table(rate_limit=limit)} if ratio else TABLES

    server.start(limited(16))
    with connect(server) as replay, replay.buffer("steps") as buffer:
        with replaysvc.connect(server.address, 5).adder("steps") as adder:
            add_open(adder, 0, 10)
            adder.flush()
            buffer.sample(32)
            assert not buffer.can_sample()
            server.stop()
            server.start(limited(None))
            buffer.sync()
            for n in range(10, 1000):  # far past what the old limit let either side do
                adder.add(n, dm_env.transition(1.0, n + 1))
            assert len(buffer.sample(100_000).info.key) == 100_000
        server.stop()
        server.start(limited(2))
        buffer.sync()
        assert not buffer.can_sample(1000)
