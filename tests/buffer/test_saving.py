"""Saving and loading. format_1 was written by version 0.3: never remake it."""

import os
import pickle
import random
import shutil
import signal
import time
from pathlib import Path

import dm_env
import numpy as np
import pytest
import tree

from replaysvc import Buffer, ReplayError, views
from tests.buffer.oracle import Oracle, assert_holds, environment
from tests.buffer.playing import play

FORMAT_1 = Path(__file__).with_name("format_1")


def files(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def story(buffer=None):
    """The oracle of format_1, which this also makes if it is given a buffer."""
    oracle = Oracle(20, "nest")
    for step in range(27):
        *arguments, extras = oracle.step(
            0, {5: "terminated", 11: "truncated", 15: "terminated"}.get(step, "open")
        )
        if buffer is not None:
            buffer.add(*arguments, extras=extras)
    if buffer is not None:
        buffer.delete(buffer.episodes()[1].keys)
    oracle.episodes[2].is_deleted = True
    return oracle


def test_the_first_format_loads_and_unpickles():
    for buffer in (Buffer.load(FORMAT_1), pickle.loads((FORMAT_1 / "pickle").read_bytes())):
        oracle = story()
        *arguments, extras = oracle.step(0)
        buffer.add(*arguments, extras=extras)
        for view in (None, views.NStep(3, 0.5), views.Window(5, "continue")):
            assert_holds(buffer, oracle, view)
        assert buffer.priority_exponent == 0.6


@pytest.mark.parametrize("exponent", [None, 0.6])
def test_a_run_that_is_saved_and_loaded_gives_the_batches_of_one_that_is_not(tmp_path, exponent):
    def run(breaks):
        buffer, batches = Buffer(3000, seed=3, priority_exponent=exponent), []
        for turn in range(12):
            play(buffer, [150, 333], 483 * turn, last_is_open=True)
            if turn in breaks:
                buffer.save(tmp_path)
                buffer = Buffer.load(tmp_path)
            info, data = buffer.sample(16, view=views.Window(6, "continue"))
            if exponent:
                buffer.update_priorities(info.key, data.observation[:, 0] + 1)
            batches += [x.ravel() for x in tree.flatten((info[1:], data))]
        return np.concatenate(batches)

    assert np.array_equal(run([]), run([0, 1, 5, 7, 8, 11]))


def test_a_second_save_writes_only_what_changed(tmp_path):
    buffer = play(Buffer(6400), [100] * 70)
    (tmp_path / "notes.txt").write_text("mine")

    def pages_written(buffer):
        before = files(tmp_path)
        buffer.save(tmp_path)
        return len(files(tmp_path).keys() - before.keys())

    assert pages_written(buffer) > 60
    assert pages_written(buffer) == 0
    assert pages_written(play(buffer, [64], 7000)) <= 2
    keys = buffer.episodes()[30].keys[:1]
    buffer.update(keys, reward=[5])
    assert pages_written(buffer) == 1
    loaded = Buffer.load(tmp_path)
    assert loaded.get(keys).reward == 5 and len(loaded) == 6400
    assert pages_written(play(loaded, [64], 7064)) <= 2
    assert len(files(tmp_path)) < 70 and (tmp_path / "notes.txt").read_text() == "mine"
    play(Buffer(6400), [100] * 70, 1).save(tmp_path)  # another buffer, of as many steps
    assert next(Buffer.load(tmp_path).scan(1)).data.action == 601


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_that_is_killed_leaves_the_old_buffer_or_the_new(tmp_path):
    buffer, chance, sizes = play(Buffer(2000), [500]), random.Random(0), set()
    buffer.save(tmp_path / "old")
    play(buffer, [1000, 900], 500)
    began = time.monotonic()
    buffer.save(tmp_path / "new")
    seconds = time.monotonic() - began
    for attempt in range(16):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(attempt))
        if not (child := os.fork()):
            buffer.save(folder)
            os._exit(0)
        if attempt:
            time.sleep(chance.uniform(0, 1.5 * seconds) * (attempt > 1))
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        actions = np.concatenate([x.data.action for x in Buffer.load(folder).scan(999)]).tolist()
        assert actions in ([*range(500)], [*range(400, 2400)])
        sizes.add(len(actions))
        buffer.save(folder)
        assert len(files(folder)) == len(files(tmp_path / "new"))
    assert sizes == {500, 2000}


def test_any_damage_is_named(tmp_path):
    play(Buffer(3), [3]).save(tmp_path)
    chance = random.Random(0)
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        flipped = [bytearray(whole) for _ in range(20)]
        for content in flipped:
            content[chance.randrange(20, len(whole))] ^= 1 << chance.randrange(8)
        for content in (b"", whole[:30], whole[:-1], *flipped, None):
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.raises(ReplayError, match=f"{path.name} is (damaged|missing)"):
                Buffer.load(tmp_path)
        path.write_bytes(whole)


def test_a_newer_save_is_neither_loaded_nor_overwritten(tmp_path):
    buffer, head = play(Buffer(3), [3]), tmp_path / "buffer.rec"
    buffer.save(tmp_path)
    head.write_bytes(newer := head.read_bytes().replace(b"buffer 1", b"buffer 2", 1))
    before = files(tmp_path)
    for call in (Buffer.load, buffer.save):
        with pytest.raises(ReplayError, match=r"format version 2.*upgrade"):
            call(tmp_path)
    assert head.read_bytes() == newer and files(tmp_path) == before


def test_a_loaded_buffer_takes_another_number_of_environments(tmp_path):
    buffer = play(Buffer(100), [4], last_is_open=True)
    adder = buffer.adder()
    adder.add_first(dm_env.restart(0))
    adder.add(9, dm_env.transition(1, 1))
    buffer.save(tmp_path)
    for loaded in (Buffer.load(tmp_path), Buffer.load(tmp_path, num_envs=2)):
        loaded.add(np.zeros(2), [7, 8], np.ones(2), np.ones(2), np.zeros(2), np.zeros(2))
        found = [(episode.length, episode.ending) for episode in loaded.episodes()]
        assert found == [(4, "truncated"), (1, "truncated"), (1, "open"), (1, "open")]


def test_a_buffer_with_no_step_saves_its_settings(tmp_path):
    for types in (None, environment("vector")):
        Buffer(5, environment=types, frame_stack_axis=0, priority_exponent=1).save(tmp_path)
        buffer = Buffer.load(tmp_path)
        buffer.add([0.0, 1.0], 0, 0, [1.0, 2.0], False, False, extras={"x": 1})
        assert buffer.sample(1).data.next_observation.tolist() == [[1, 2]]
        assert buffer._row().observation.frame_stack_axis == 0


def test_latents_that_were_written_back_are_saved_with_their_last_rows(tmp_path):
    buffer = Buffer(50, compress=True, path=tmp_path / "columns")
    for t in range(60):
        buffer.add(t, 0, 0, t + 1, t % 7 == 6, False, extras={"latent": np.zeros(300, "f")})
    for info, data in buffer.scan(16, view=views.Window(5, "continue")):
        latents = np.empty_like(data.extras["latent"])
        latents[...] = data.observation[..., None] + 0.5 * data.extras["is_last"][..., None]
        buffer.update(info.key, extras={**data.extras, "latent": latents})
    buffer.save(tmp_path / "saved")
    data = Buffer.load(tmp_path / "saved").sample(64, view=views.Window(5)).data
    assert np.array_equal(
        data.extras["latent"][..., 9], data.observation + data.extras["is_last"] / 2
    )
