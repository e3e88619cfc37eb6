"""Datasets that Minari wrote, and what Minari reads of ours."""

import collections
import json
import re
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import dm_env
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import ReplayError, ReplayTimeout, SpecError
from replaysvc.formats import Report, export_dataset, import_dataset, starter_file
from tests import test_docs
from tests.formats.stored import assert_same, joined, transitions
from tests.harness import COMMAND, cli, eventually
from tests.interrupts import Interrupter
from tests.relay import Relay

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")
spaces, EpisodeBuffer = gymnasium.spaces, minari.data_collector.EpisodeBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None")
STORAGES = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
PLAIN = {
    "observation": {"shape": [3], "dtype": "float32"},
    "action": {"dtype": "int64"},
    "reward": {"dtype": "float64"},
}
RICH = spaces.Dict(
    image=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    stack=spaces.Box(0, 255, (84, 84, 4), np.uint8),
    mission=spaces.Text(12, min_length=0, charset="abc é猫"),
    pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Box(-1, 1, (2,), np.float64)]),
    switches=spaces.MultiBinary(3),
)
RICH_ACTION = spaces.Tuple([spaces.MultiDiscrete([3, 4]), VECTOR])


def column(space, rows):
    values = [space.sample() for _ in range(rows)]
    stack = lambda *x: list(x) if isinstance(x[0], str) else np.stack(x)  # noqa: E731
    return tree.map_structure(stack, *values)


def create(name, lengths, observation=VECTOR, action=None, change=None, **options):
    """Every other episode terminates."""
    action, rng, buffers = action or spaces.Discrete(4), np.random.default_rng(0), []
    observation.seed(0), action.seed(0)
    for number, steps in enumerate(lengths):
        ends = np.arange(steps) == steps - 1
        fields = {
            "observations": column(observation, steps + 1),
            "actions": column(action, steps),
            "rewards": rng.random(steps),
            "terminations": ends & (number % 2 == 0),
            "truncations": ends & (number % 2 == 1),
        }
        buffers.append(EpisodeBuffer(**fields | (change(number, fields) if change else {})))
    options = {"jpeg_encoding": False, "observation_space": observation} | options
    return minari.create_dataset_from_buffers(name, buffers, action_space=action, **options)


def as_arrays(values):
    """With text as a table gives it."""

    def convert(part):
        return np.array([x.encode() for x in part], object) if isinstance(part, list) else None

    return tree.traverse(convert, values)


def assert_same_episodes(found, expected):
    assert (found.total_episodes, found.total_steps) == (len(expected), expected.total_steps)
    for ours, theirs in zip(found, expected, strict=True):
        for key in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(*(as_arrays(getattr(each, key)) for each in (ours, theirs)))


def with_infos(number, fields):
    rows = len(fields["rewards"]) + 1
    goal = np.arange(rows * 2.0).reshape(rows, 2)
    said = [f"é{t}" for t in range(rows)]
    return {"infos": {"goal": goal, "said": said, "arm": {"grip": list(np.arange(rows) == 2)}}}


@STORAGES
def test_a_round_trip_is_exact(storage, serve, minari_folder):
    source = create("lab/in-v0", [1, 70, 3, 9], RICH, RICH_ACTION, with_infos, data_format=storage)
    replay = serve(starter_file("minari:lab/in-v0"))
    assert import_dataset("minari:lab/in-v0", replay, "demos") == Report(4, 83)

    held, episodes = transitions(replay), list(source)
    observations = [as_arrays(each.observations) for each in episodes]
    assert_same(held.observation, joined(observations, slice(-1)))
    assert_same(held.next_observation, joined(observations, slice(1, None)))
    assert_same(held.action, joined([each.actions for each in episodes]))
    assert_same(held.reward, joined([each.rewards for each in episodes]))
    assert np.flatnonzero(held.discount == 0).tolist() == [0, 73]
    assert held.extras["said"][:3].tolist() == [x.encode() for x in ("é1", "é1", "é2")]
    assert np.flatnonzero(held.extras["arm"]["grip"]).tolist() == [2, 72, 75]

    assert export_dataset(replay.checkpoint(), "minari:new/deep/out-v0", "demos") == Report(4, 83)
    exported = minari.load_dataset("new/deep/out-v0")
    assert_same_episodes(exported, source)
    assert_same(exported[1].infos["goal"][1:], source[1].infos["goal"][1:])
    assert sorted(minari.list_local_datasets()) == ["lab/in-v0", "new/deep/out-v0"]
    assert sorted(path.name for path in minari_folder.iterdir()) == ["lab", "new"]
    for key in ("image", "pair"):
        assert exported.observation_space[key] == RICH[key]
    assert all(
        x in exported.observation_space["mission"] for x in source[1].observations["mission"]
    )

    replay.clear("demos")
    import_dataset("minari:new/deep/out-v0", replay, "demos")
    assert_same(transitions(replay), held)


@STORAGES
def test_what_minaris_collector_recorded_comes_as_minari_reads_it(storage, serve):
    """By default it stores images as JPEG."""
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("FrozenLake-v1"), lambda at: np.full(image.shape, 9 * at, np.uint8), image
    )
    env = minari.DataCollector(env, data_format=storage)
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    episodes = list(env.create_dataset("lake-v0"))
    replay = serve(starter_file("minari:lake-v0"))
    import_dataset("minari:lake-v0", replay, "demos")
    held = transitions(replay)
    assert_same(held.observation, joined([each.observations for each in episodes], slice(-1)))
    assert (held.reward.dtype, np.sum(held.discount == 0)) == (np.float64, 3)


def test_the_commands_and_the_manuals_page(tmp_path, server):
    env = minari.DataCollector(gymnasium.make("Pendulum-v1"))
    for seed in range(2):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    source = env.create_dataset("pendulum/expert-v0")
    blocks = test_docs.blocks_of(test_docs.ROOT / "docs" / "importing.md")
    examples = [block.code for block in blocks if block.note == test_docs.WITH_MINARI]
    (tmp_path / "page.py").write_text("\n".join([*examples, "print('ran')"]))
    assert examples
    assert test_docs.run_python(tmp_path, "page.py").endswith("ran\n")

    done = cli("init", "--dataset", "minari:pendulum/expert-v0", "-o", server.file)
    assert done.returncode == 0, done.stderr
    server.start()
    arguments = "import", "minari:pendulum/expert-v0", server.address, "--table", "demos"
    assert cli(*arguments).stdout == "Imported 2 episodes, 400 steps, into demos.\n"
    assert cli(*arguments).stderr.startswith("warning: minari:pendulum/expert-v0: the table alre")
    server.stop()
    done = cli("export", server.data, "minari:twice-v0", "--table", "demos")
    assert (done.stdout, done.stderr) == (
        "Exported 4 episodes, 800 steps, as minari:twice-v0.\n",
        "",
    )
    assert_same(minari.load_dataset("twice-v0")[3].observations, source[1].observations)
    again = cli("export", server.data, "minari:twice-v0", "--table", "demos")
    assert (again.returncode, "twice-v0 exists" in again.stderr) == (2, True)


def steps(max_size=1000, **settings):
    return {"steps": {}, "max_size": max_size, **settings}


N_STEP = {"n_step": {"steps": 3, "discount": 0.9}}
KINDS = {
    "steps": ({"steps": {}}, 34),
    "n_step": (N_STEP, 38),
    "padded": ({"sequence": {"length": 8, "period": 4}}, 9),
    "whole": ({"sequence": {"length": 8, "period": 4, "end_of_episode": "write"}}, 8),
    "continued": ({"sequence": {"length": 8, "period": 4, "end_of_episode": "continue"}}, 8),
    "episodes": ({"episode": {"max_length": 21}}, 3),
}


def test_the_room_that_it_asks_for_is_exactly_what_it_takes(serve):
    create("d-v0", [20, 1, 13])
    tables = {name: kind | {"max_size": size} for name, (kind, size) in KINDS.items()}
    tables |= {f"small {name}": x | {"max_size": x["max_size"] - 1} for name, x in tables.items()}
    replay = serve(environment=PLAIN, tables=tables)
    notes = {}
    for name, (_, size) in KINDS.items():
        with pytest.raises(SpecError, match=f"evicted unless max_size is at least {size}\\."):
            import_dataset("minari:d-v0", replay, f"small {name}")
        notes[name] = " ".join(import_dataset("minari:d-v0", replay, name).notes)
        assert [replay.tables()[x].inserts for x in (name, f"small {name}")] == [size, 0]
    assert "1 episode left out, shorter" in notes.pop("whole")
    assert "after the last whole window" in notes.pop("continued")
    assert not any(notes.values())
    with pytest.raises(SpecError, match="and 3 are there, so some would be evicted"):
        import_dataset("minari:d-v0", replay, "episodes")
    assert "evicted" in import_dataset("minari:d-v0", replay, "episodes", force=True).notes[0]


def test_a_limiter_that_would_block_is_named_first_and_can_be_waited_for(serve):
    create("d-v0", [5] * 12)
    ratio = steps(rate_limit={"samples_per_insert": 32})
    queue = {"episode": {"max_length": 6}, "max_size": 2, "queue": True}
    replay = serve(environment=PLAIN, tables={"ratio": ratio, "queue": queue})
    with pytest.raises(SpecError, match="limiter would block after 9 of 60 steps"):
        import_dataset("minari:d-v0", replay, "ratio")
    with pytest.raises(SpecError, match=r"'queue': the table's limiter would block after 2 of 12"):
        import_dataset("minari:d-v0", replay, "queue")
    assert not any(table.inserts for table in replay.tables().values())

    arguments = ("minari:d-v0", replay, "queue")
    importer = threading.Thread(target=import_dataset, args=arguments, kwargs={"force": True})
    importer.start()
    with replay.batches("queue", 1) as batches:
        rewards = [next(batches).data.reward[0, :-1] for _ in range(12)]
    importer.join()
    assert_same(rewards, [episode.rewards for episode in minari.load_dataset("d-v0")])
    impatient = replaysvc.connect(replay.server_address, 0.5)
    with pytest.raises(ReplayTimeout, match=r"stopped in episode \d+ of minari:d-v0"):
        import_dataset("minari:d-v0", impatient, "queue", force=True)


def test_fields_are_checked_before_anything_is_added(serve, caplog):
    create("d-v0", [4], spaces.Dict(a=VECTOR, b=VECTOR), VECTOR, with_infos)
    vector = PLAIN["observation"]
    fitting = {"observation": {"a": vector}, "action": vector}
    wrong = {"observation": {"a": {"shape": [4], "dtype": "float32"}, "c": vector}}
    tables = {
        "part": steps(origin="policy"),
        "wrong": steps(environment=wrong | {"action": vector | {"dtype": "int32"}}),
        "online": steps(extras={"log_prob": {"dtype": "float32"}}),
        "short": {"episode": {"max_length": 4}, "max_size": 9},
        "raw": {"signature": vector, "max_size": 9},
    }
    replay = serve(environment=fitting, weights=["policy"], tables=tables)
    for table, message in {
        "wrong": r"observation\['a'\] is float32\[3\], expected float32\[4\]; it lacks "
        r"observation\['c'\]; its action is float32\[3\], expected int32\[3\]",
        "online": r"it lacks extras\['log_prob'\] \(give this table `extras` of its own\)",
        "short": "max_length must be at least 5",
        "raw": "does not declare how its items are made",
        "prat": "did you mean 'part'",
    }.items():
        with pytest.raises(SpecError, match=message):
            import_dataset("minari:d-v0", replay, table)
    assert not any(table.inserts for table in replay.tables().values())
    rounded, left_out = import_dataset("minari:d-v0", replay, "part").notes
    assert rounded == "reward is rounded from float64[] to float32[]"
    assert "left out: observation['b'], extras['arm']['grip'], extras['goal']" in left_out
    assert left_out in caplog.text
    assert sorted(transitions(replay, "part").extras) == ["actor", "policy_version"]


def test_odd_episodes(serve):
    def odd(number, fields):
        none, last = np.zeros(3, bool), np.arange(3) == 2
        return [
            {"rewards": np.array([0, 0, 1]), "infos": {"count": 7, "per_step": np.arange(3)}},
            {"terminations": none, "truncations": none, "infos": {"per_step": np.arange(3)}},
            {"terminations": np.array([1, 0, 1], bool), "truncations": last},
            {"rewards": np.array([0, np.nan, 0])},
        ][number]

    create("d-v0", [3] * 4, change=odd)
    counted = steps(extras={"per_step": {"dtype": "int64"}})
    replay = serve(environment=PLAIN, tables={"demos": steps(), "counted": counted})
    report = import_dataset("minari:d-v0", replay, "demos", skip_bad=True)
    assert re.match("left out as bad: episode 3: step 1: .*reward holds nan", report.notes[-1])
    held = transitions(replay)
    assert held.discount.tolist() == [1, 1, 0, 1, 1, 1, 0, 1, 0]
    assert_same(held.reward[3:6], minari.load_dataset("d-v0")[1].rewards)
    with pytest.raises(SpecError, match=r"episode 2: it lacks extras\['per_step'\]"):
        import_dataset("minari:d-v0", replay, "counted")
    import_dataset("minari:d-v0", replay, "counted", skip_bad=True)
    assert transitions(replay, "counted").extras["per_step"].tolist() == [0, 1, 2] * 2


@STORAGES
def test_bad_episodes_leave_the_table_as_it_was(storage, serve, minari_folder):
    def flawed(number, fields):
        return {
            4: {"infos": {"late": list(range(6))}},
            6: {"observations": fields["observations"][:-1]},
            8: {"rewards": np.full(5, np.inf)},
        }.get(number, {})

    source = create("d-v0", [5] * 10, change=flawed, data_format=storage)
    good = [1, 2, 3, 4, 5, 7, 9]
    expected = joined([source[number].observations for number in good], slice(-1))
    data = minari_folder / "d-v0/data"
    if storage == "hdf5":
        with pytest.importorskip("h5py").File(data / "main_data.hdf5", "a") as file:
            del file["episode_0"]
    else:
        shutil.rmtree(data / "0")
    replay = serve(environment=PLAIN, tables={"demos": steps(50)})
    with pytest.raises(SpecError, match=r"3 bad episodes, so nothing .* --skip-bad") as caught:
        import_dataset("minari:d-v0", replay, "demos")
    assert re.findall(r"^episode (\d+): ", str(caught.value), re.MULTILINE) == ["0", "6", "8"]
    assert replay.tables()["demos"].inserts == 0
    report = import_dataset("minari:d-v0", replay, "demos", skip_bad=True)
    assert (report.episodes, report.steps, report.bad_episodes) == (7, 35, (0, 6, 8))
    assert report.notes[-1] == "left out, as the first episode lacks them: extras['late']"
    assert_same(transitions(replay).observation, expected)


def test_every_bad_episode_is_named_and_some_must_be_good(serve):
    create("d-v0", [1] * 23, change=lambda *_: {"rewards": np.array([np.nan])})
    replay = serve(environment=PLAIN, tables={"demos": steps()})
    with pytest.raises(SpecError, match=r"(?s)imported\n.*episode 19: .*\nepisodes 20, 21, 22$"):
        import_dataset("minari:d-v0", replay, "demos", skip_bad=True)


def test_what_minari_0_5_0_wrote(serve, minari_folder):
    """A lone action has no dimension of time, and no key says that images are raw."""
    action = spaces.Dict(key=spaces.Discrete(4), push=spaces.Box(-1, 1, (1,)), turn=VECTOR)
    episodes = list(create("d-v0", [1, 3, 1], RICH["image"], action))
    data = minari_folder / "d-v0/data"
    with pytest.importorskip("h5py").File(data / "main_data.hdf5", "a") as file:
        for actions in (file["episode_0/actions"], file["episode_2/actions"]):
            for key in action:
                actions[key] = actions.pop(key)[0]
    metadata = json.loads((data / "metadata.json").read_text()) | {"minari_version": "0.5.0"}
    del metadata["jpeg_encoding"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    replay = serve(starter_file("minari:d-v0"))
    assert import_dataset("minari:d-v0", replay, "demos") == Report(3, 5)
    held = transitions(replay)
    assert_same(held.action, joined([each.actions for each in episodes]))
    assert_same(held.observation, joined([each.observations for each in episodes], slice(-1)))


def test_bad_names_and_files(minari_folder):
    create("door/human-v0", [3])
    for name, message in {
        "door/human-v0": "expected minari:ID, rlds:DIR or",
        "minari:door/humna-v0": "did you mean 'door/human-v0'",
        "minari:pen/cloned-v2": "run `minari download pen/cloned-v2`",
        "minari:door/human": "is no Minari id",
        "minari:../human-v0": "is no Minari id",
    }.items():
        with pytest.raises(SpecError, match=message):
            starter_file(name)
    with pytest.raises(SpecError, match="a Minari dataset has no splits"):
        starter_file("minari:door/human-v0", split="train")
    data = minari_folder / "door/human-v0/data"
    (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:900])
    with pytest.raises(ReplayError, match=r"no episode can be read. Episode 0: .*truncated"):
        starter_file("minari:door/human-v0")
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(SpecError, match="lacks action_space, so Minari would run whatever code"):
        starter_file("minari:door/human-v0")


def test_an_episode_that_arrow_splits_is_refused():
    rows = 140_000
    flags = np.zeros(rows - 1, bool)
    long = {"observations": np.zeros((rows, 3), np.float32), "actions": flags.astype(int)}
    long |= {"rewards": flags * 1.0, "terminations": flags, "truncations": flags}
    create("d-v0", [1], change=lambda *_: long, data_format="arrow")
    with pytest.raises(SpecError, match=r"steps, expected 139,999\. It reads very long"):
        starter_file("minari:d-v0")


def test_two_shards_over_a_slow_link_each_take_their_part(serve):
    create("d-v0", [10] * 6)
    shards = [serve(environment=PLAIN, tables={"demos": steps(30)}) for _ in range(2)]
    relay = Relay(int(shards[0].server_address.rpartition(":")[2]), rate=20_000)
    with replaysvc.connect([relay.address, shards[1].server_address], 60) as replay:
        assert import_dataset("minari:d-v0", replay, "demos") == Report(6, 60)
        with pytest.raises(SpecError, match="30 steps on a shard, and 30 are there"):
            import_dataset("minari:d-v0", replay, "demos")
    relay.close()
    episodes = list(minari.load_dataset("d-v0"))
    for index, shard in enumerate(shards):
        assert_same(transitions(shard).reward, joined([x.rewards for x in episodes[index::2]]))


def test_a_journal_carries_an_import_across_a_crash_and_into_an_export(server):
    source = create("d-v0", [700] * 6)
    server.file.write_text(starter_file("minari:d-v0"))
    server.start(None, "--journal")

    def crash_half_way(subject, done):
        if (subject, done) == ("minari:d-v0", 0.5):
            eventually(lambda: replay.tables()["demos"].size)
            server.crash_engine()

    with replaysvc.connect(server.address, 60) as replay:
        import_dataset("minari:d-v0", replay, "demos", progress=crash_half_way)
    assert len(server.events("serving")) == 2
    server.kill()
    assert export_dataset(server.data, "minari:d-v1", "demos") == Report(6, 4200)
    assert_same_episodes(minari.load_dataset("d-v1"), source)


def play(adder, length, ends=True, discount=1.0):
    adder.add_first(dm_env.restart(np.zeros(3)))
    for t in range(length):
        make = dm_env.truncation if ends and t == length - 1 else dm_env.transition
        adder.add(t, make(1.0, np.zeros(3), discount))


def test_an_export_reports_cut_episodes(serve):
    replay = serve(environment=PLAIN, tables={"demos": steps(40), "empty": steps()})
    with replay.adder("demos") as adder:
        play(adder, 25), play(adder, 12, discount=0.5), play(adder, 20, ends=False)
        adder.flush()
        saved = replay.checkpoint()
    report = export_dataset(saved, "minari:whole-v0", "demos")
    assert (report.episodes, report.steps, report.cut_episodes) == (1, 12, 2)
    assert report.notes[0].startswith("1 episode whose start was evicted or lost: 8 steps left")
    assert report.notes[1].startswith("1 episode whose end had not arrived or was lost: 20 steps")
    assert report.notes[2].startswith("12 steps lost a discount")
    export_dataset(saved, "minari:all-v0", "demos", keep_cut=True)
    episodes = list(minari.load_dataset("all-v0"))
    assert [x.actions.tolist() for x in episodes] == [
        list(range(*ends)) for ends in ((17, 25), (12,), (20,))
    ]
    assert all(x.truncations[-1] and not x.terminations.any() for x in episodes)
    with pytest.raises(SpecError, match="holds no whole episode"):
        export_dataset(saved, "minari:none-v0", "empty")
    assert sorted(minari.list_local_datasets()) == ["all-v0", "whole-v0"]


def test_named_tuples_frame_stacks_and_unnamed_extras_go_out_and_come_back(serve):
    Seen = collections.namedtuple("Seen", "z frames")
    stack = {"shape": [32, 32, 4], "dtype": "uint8", "frame_stack_axis": 2}
    environment = PLAIN | {"observation": Seen({"dtype": "bool"}, stack)}
    extras = [{"dtype": "float16"}, {"shape": [2], "dtype": "uint64"}]
    episodes = {"episode": {"max_length": 30}, "max_size": 9}
    replay = serve(environment=environment, extras=extras, tables={"demos": steps(), "e": episodes})
    frames = np.random.default_rng(0).integers(0, 256, (32, 32, 30), np.uint8)
    with replay.adder(["demos", "e"]) as adder:
        adder.add_first(dm_env.restart(Seen(True, frames[..., :4])))
        for t in range(1, 26):
            make = dm_env.termination if t == 25 else dm_env.transition
            adder.add(t, make(t, Seen(t % 2, frames[..., t : t + 4])), (t, [t, 2**63 + t]))
    held, saved = transitions(replay), replay.checkpoint()
    for table in ("demos", "e"):
        export_dataset(saved, f"minari:{table}-v0", table)
    for table in ("demos", "e"):
        replay.clear("demos")
        assert import_dataset(f"minari:{table}-v0", replay, "demos") == Report(1, 25)
        assert_same(transitions(replay), held)


@pytest.mark.parametrize("dataset", ["minari:d-v0", "rlds:d"])
def test_lists_and_jpeg_go_out_decoded_and_come_back(dataset, serve, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_datasets")
    monkeypatch.chdir(tmp_path)
    image = {"shape": [16, 16, 3], "dtype": "uint8"}
    tokens = {"shape": [2, None], "dtype": "int32", "max_length": 5}
    tables = {
        name: steps(environment={"observation": seen, "action": tokens})
        for name, seen in (("demos", image | {"codec": "jpeg"}), ("raw", image))
    }
    replay = serve(tables=tables)
    frames = np.random.default_rng(0).integers(0, 256, (14, 16, 16, 3), np.uint8)
    with replay.adder("demos") as adder:
        adder.add_first(dm_env.restart(frames[0]))
        for t in range(1, 14):
            make = dm_env.termination if t == 13 else dm_env.transition
            adder.add([[t] * (t % 4), [0]], make(1.0, frames[t]))
    export_dataset(replay.checkpoint(), dataset, "demos")
    assert import_dataset(dataset, replay, "raw") == Report(1, 13)
    assert_same(transitions(replay, "raw"), transitions(replay))


@pytest.mark.parametrize("dataset", ["minari:d-v0", "rlds:d"])
def test_origins_go_out_and_come_back(dataset, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay = serve(environment=PLAIN, weights=["w"], tables={"demos": steps(origin="w")})
    with replay.adder("demos", name="actor-3") as adder:
        adder.add_first(dm_env.restart(np.zeros(3)))
        for adder.policy_version, make in ((1, dm_env.transition), (5, dm_env.termination)):
            adder.add(0, make(0.0, np.zeros(3)))
    held = transitions(replay)
    assert held.extras["policy_version"].tolist() == [1, 5]
    export_dataset(replay.checkpoint(), dataset, "demos")
    replay.clear("demos")
    assert import_dataset(dataset, replay, "demos").steps == 2
    assert_same(transitions(replay), held)


def test_tables_that_minari_cannot_hold(serve, minari_folder):
    odd = PLAIN | {"reward": {"a": {"dtype": "float32"}}, "action": {"x/y": {"dtype": "bfloat16"}}}
    binary = PLAIN | {"action": {"dtype": "string"}}
    tables = {"odd": steps(environment=odd), "n": N_STEP | {"max_size": 9}}
    texts = {"binary": b"\xff", "nul": b"a\0b"}
    replay = serve(
        environment=PLAIN, tables=tables | dict.fromkeys(texts, steps(environment=binary))
    )
    for table, text in texts.items():
        with replay.adder(table) as adder:
            adder.add_first(dm_env.restart(np.zeros(3)))
            adder.add(text, dm_env.termination(0.0, np.zeros(3)))
    saved = replay.checkpoint()
    for table, message in {
        "odd": r"the reward is a nest; action\['x/y'\] is bfloat16\[\]; .* has a slash",
        "binary": r"only UTF-8 with no NUL, and action has b'\\xff'",
        "nul": r"action has b'a\\x00b'",
        "n": "export a step or episode table",
        "od": "did you mean 'odd'",
    }.items():
        with pytest.raises(SpecError, match=message):
            export_dataset(saved, "minari:lab/d-v0", table)
    assert not list(minari_folder.iterdir())


def test_an_export_that_is_stopped_leaves_nothing(serve, minari_folder):
    replay = serve(environment=PLAIN, tables={"demos": steps(100_000), "few": steps()})
    for table, count in (("demos", 5000), ("few", 20)):
        with replay.adder(table) as adder:
            for _ in range(count):
                play(adder, 2)
    saved = replay.checkpoint()
    command = [*COMMAND, "export", saved, "minari:d-v0", "--table", "demos"]
    with subprocess.Popen(command) as process:
        eventually(lambda: any(Path(minari_folder).glob(".*/*/data/*.hdf5")))
        process.terminate()
        assert process.wait(60) != 0
    assert not list(minari_folder.iterdir())

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    done = cli(*command[len(COMMAND) :], preexec_fn=fill_the_disk)
    assert (done.returncode, "error: cannot write minari:d-v0" in done.stderr) == (1, True), done
    assert not list(minari_folder.iterdir())

    with Interrupter(seed=0, within=0.3) as interrupter:
        for n in range(12):
            interrupter.survives(export_dataset, saved, f"minari:d-v{n}", "few")
    assert interrupter.count
    assert all(x["total_steps"] == 40 for x in minari.list_local_datasets().values())
