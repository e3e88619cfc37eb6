"""The released package, taken from git, beside this one: its calls, its pickles and its servers."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import SpecError
from replaysvc.wire import declarations
from replaysvc.wire.generated.control_pb2 import Status
from tests.harness import running_server
from tests.model import NUMBERED, ONE_STEP, fill, leaf, queue

RELEASE = "045916f"
STACKED = {**NUMBERED, "observation": leaf(2, dtype="int64", frame_stack_axis=0)}
OLD_TABLES = {
    "t": queue(**ONE_STEP),
    "stacks": queue(**ONE_STEP, environment=STACKED),
    "words": queue(signature=leaf(None, dtype="string")),
}
NEW_TABLES = {
    "steps": {"steps": {}, "max_size": 1000},
    "text": queue(**ONE_STEP, environment={**NUMBERED, "action": leaf(dtype="string")}),
    "notes": queue(**ONE_STEP, extras=[{"note": leaf(dtype="string")}]),
    "lists": queue(signature=leaf(None, max_length=4)),
    "camera": queue(signature=leaf(8, 8, dtype="uint8", codec="jpeg")),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs code with the released package, and gives back its `result`, pickled."""
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[1]
    command = ["git", "archive", RELEASE, "replaysvc"]
    archive = subprocess.run(command, cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)

    def run(code):
        head = "import dm_env, os, pickle, sys, replaysvc\n"
        check = "assert replaysvc.__file__.startswith(os.getcwd())\n"
        tail = "\nsys.stdout.buffer.write(pickle.dumps(result))"
        process = subprocess.run(
            [sys.executable, "-c", head + check + code + tail],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(folder)},
            capture_output=True,
        )
        assert process.returncode == 0, process.stderr.decode()
        return pickle.loads(process.stdout)

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def address():
    with running_server({"environment": NUMBERED, "tables": OLD_TABLES | NEW_TABLES}) as server:
        yield server.address


def test_a_released_client_works_on_the_tables_that_it_understands(released, address):
    sample, refusal = released(f"""
replay = replaysvc.connect({address!r}, 30)
with replay.adder("stacks") as adder:
    adder.add_first(dm_env.restart([1, 2]))
    adder.add(7, dm_env.termination(0.5, [2, 3]))
try:
    replay.adder("steps")
except replaysvc.SpecError as error:
    result = next(replay.batches("stacks", 1)), str(error)
""")
    assert type(sample) is replaysvc.ReplaySample
    assert (sample.data.action.tolist(), sample.data.next_observation.tolist()) == ([7], [[2, 3]])
    assert "table 'steps' does not declare how its items are made" in refusal


def test_a_released_client_can_look_at_a_server_with_only_new_tables(released):
    with running_server({"environment": NUMBERED, "tables": NEW_TABLES}) as server:
        names = released(f"result = [*replaysvc.connect({server.address!r}).tables()]")
    assert sorted(names) == sorted(NEW_TABLES)


def test_a_released_client_reads_the_text_that_we_write(released, address):
    replaysvc.connect(address, 30).insert("words", [["a", "é"]])
    words, declared = released(f"""
replay = replaysvc.connect({address!r}, 30)
declared = [name for name, table in replay.tables().items() if table.declaration]
result = next(replay.batches("words", 1)).data.tolist(), declared
""")
    assert words == [[b"a", "é".encode()]]
    assert sorted(declared) == sorted(OLD_TABLES)


def test_what_the_release_pickled_still_works(released, address):
    checkpoint = Path(__file__).parent / "checkpoints" / "format_1"
    replay, adder, vector, config, table, statistics = released(f"""
replay = replaysvc.connect({address!r}, 30)
saved = replaysvc.open_checkpoint({str(checkpoint)!r})
result = (
    replay,
    replay.adder("t", priority=replaysvc.adders.BlockPriority(len), max_delay=1),
    replay.vector_adder("t", 1),
    replaysvc.Config(environment={NUMBERED!r}, tables={OLD_TABLES!r}),
    replay.tables()["t"],
    [(saved.statistics(name), saved.contents(name), saved.tables[name]) for name in saved.tables],
)
""")
    with vector:
        vector.add_first([1])
        vector.add([0], [2], [0], [True], [False])
    with adder:
        adder.add_first(dm_env.restart(3))
        adder.add(0, dm_env.transition(0, 4))
    with replay.batches("t", 2, expect=config) as batches:
        assert next(batches).data.observation.tolist() == [1, 3]
    assert config == replaysvc.Config(environment=NUMBERED, tables=OLD_TABLES)
    assert table.spec == replay.tables()["t"].spec
    assert all(len(contents.priorities) == saved.size for _, contents, saved in statistics)


@pytest.mark.reverb
def test_this_client_works_on_a_released_server(released):
    code = f"""
import sys, replaysvc
with replaysvc.serve({{"environment": {NUMBERED!r}, "tables": {OLD_TABLES!r}}}) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(released.folder)}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=released.folder, env=environment, **options
    ) as server:
        replay = replaysvc.connect(server.stdout.readline().strip(), 30)
        fill(replay, "t", range(3))
        with replay.batches("t", 3) as batches:
            assert np.array_equal(next(batches).data.observation, [0, 1, 2])


@pytest.mark.parametrize(
    "change",
    [
        {"lifetime": 60},
        {"n_step": {"steps": 1, "discount": 1, "lambda": 0.9}},
        {"environment": {**NUMBERED, "observation": leaf(3, unit="metres")}},
    ],
)
def test_a_key_of_a_later_release_affects_only_its_own_table(released, change):
    known, status = {**queue(**ONE_STEP), "environment": NUMBERED}, Status()
    declarations.publish({"known": known, "later": known | change}, status)
    read = declarations.read(status)
    assert read["known"].n_step.steps == 1
    assert isinstance(read["later"], SpecError)
    assert "table 'later' needs a newer replaysvc" in str(read["later"])
    document = json.loads(status.config_json)
    assert released(f"result = [*replaysvc.Config.model_validate({document!r}).tables]") == [
        "known"
    ]
