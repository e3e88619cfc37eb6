"""Step tables in every framework, in checkpoints, and in the commands."""

import json
import shutil
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import testing, views
from replaysvc.datasets import make_reverb_dataset, n_step_transitions, sarsa_transitions
from replaysvc.datasets.offline.saved import episodes_of
from tests.datasets.step_tables import oracle
from tests.datasets.step_tables.oracle import COUNTED, add_counted
from tests.harness import cli, eventually, running_server
from tests.model import Episode, assert_same_items, leaf

STACKS = {
    "observation": leaf(2, 3, 4, dtype="uint8", frame_stack_axis=2),
    "action": leaf(dtype="int32"),
}
CARTPOLE = {"observation": leaf(4), "action": leaf(dtype="int64")}
STEPS = {"steps": {}, "max_size": 10_000}
TABLES = {
    "counted": {**STEPS, "environment": COUNTED},
    "episodes": {"episode": {"max_length": 200}, "max_size": 100, "environment": COUNTED},
    "stacks": {**STEPS, "environment": STACKS, "extras": {"state": leaf(2)}},
    "cartpole": {**STEPS, "environment": CARTPOLE},
}
CONFIG = {"tables": TABLES}
VIEWS = [None, views.NStep(3, 0.5), views.Window(4), views.Window(4, "skip", ["observation"])]
LENGTHS = [1, 150, 3, 46]
# A checkpoint of `stacked_episodes()` in the table "stacks". It must open in every release.
FORMAT_1 = Path(__file__).parents[2] / "checkpoints" / "format_1_steps"


def stacked_episodes():
    episodes = [Episode(np.random.default_rng(n), n, frames=4, axis=2) for n in (2, 30, 9)]
    return oracle.numbered_actions(episodes)


def fill(replay):
    with replay.adder(["counted", "episodes"]) as adder:
        add_counted(adder, 0, LENGTHS)
    with replay.adder("stacks") as adder:
        for episode in stacked_episodes():
            episode.play(adder)


@pytest.fixture(scope="module")
def replay():
    with running_server(CONFIG) as server, replaysvc.connect(server.address, 30) as client:
        fill(client)
        yield client


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with replaysvc.serve(CONFIG, data_dir=folder) as server:
        fill(replaysvc.connect(server.address, 30))
    return folder


@pytest.fixture(scope="module")
def saved(data_dir):
    with replaysvc.open_checkpoint(data_dir) as checkpoint:
        yield checkpoint


@pytest.mark.parametrize("view", VIEWS)
def test_every_source_gives_the_same_static_types(replay, saved, view):
    pytest.importorskip("tensorflow")
    dataset = replay.dataset("stacks", 5, view=view)
    others = [
        testing.fake_dataset(CONFIG, "stacks", 5, view=view),
        saved.dataset("stacks", 5, view=view, seed=0, drop_remainder=True),
        make_reverb_dataset(replay, 5, table="stacks", view=view, postprocess=lambda x: x),
    ]
    assert all(spec.shape.is_fully_defined() for spec in tree.flatten(dataset.element_spec))
    for each in (dataset, *others):
        assert each.element_spec == dataset.element_spec
        testing.assert_matches(next(iter(each)), CONFIG, "stacks", 5, view=view)
    testing.assert_matches(
        next(replay.batches("stacks", 5, view=view)), CONFIG, "stacks", 5, view=view
    )


def test_jax_reads_a_view(replay):
    jax = pytest.importorskip("jax")
    with replay.jax_batches("counted", 64, view=views.NStep(3, 1), reuse=2) as batches:
        data = next(batches).data
    assert isinstance(data.reward, jax.Array)
    assert (data.next_observation - data.observation == data.reward).all()


def test_torch_reads_a_view_and_scales_a_first_rows_image(replay):
    torch = pytest.importorskip("torch")
    view = views.Window(4, first_row_only="observation")
    data = next(iter(replay.torch_dataset("stacks", 5, view=view, image_dtype=torch.float32))).data
    assert (data.observation.shape, data.action.shape) == ((5, 2, 3, 4), (5, 4))
    assert 0 < data.observation.max() <= 1


@pytest.mark.filterwarnings("ignore:each DataLoader worker")
def test_data_loader_workers_with_one_seed_draw_different_batches(replay, monkeypatch):
    torch = pytest.importorskip("torch")
    dataset, batches = replay.torch_dataset("counted", 20, seed=1), []
    for number in (0, 1, 1):
        worker = types.SimpleNamespace(id=number)
        monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda worker=worker: worker)
        batches.append(next(iter(dataset)).data.action.tolist())
    assert batches[0] != batches[1] == batches[2]


@pytest.mark.parametrize("has_mask", [True, False])
def test_the_sequence_helpers_give_the_same_for_torch(replay, has_mask):
    torch = pytest.importorskip("torch")
    with replay.batches("stacks", 64, view=views.Window(8, "continue")) as batches:
        data = next(batches).data
    data = data if has_mask else data._replace(extras=())
    tensors = tree.map_structure(torch.from_numpy, data)
    for helper in (sarsa_transitions, lambda sequences: n_step_transitions(sequences, 3, 0.9)):
        found, expected = tree.flatten(helper(tensors)), tree.flatten(helper(data))
        for tensor, array in zip(found, expected, strict=True):
            np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-6)


def test_record_feeds_a_step_table(replay):
    envs = replaysvc.gym.record(gymnasium.make_vec("CartPole-v1", 4), replay, "cartpole")
    envs.reset(seed=0)
    for _ in range(100):
        envs.step(np.ones(4, np.int64))
    envs.close()
    with replay.batches("cartpole", 1000) as batches:
        data = next(batches).data
    moved = data.next_observation[:, 0] - data.observation[:, 0]
    np.testing.assert_allclose(moved, 0.02 * data.observation[:, 1], atol=1e-6)
    assert set(data.discount) == {0, 1}


def actions(batches):
    return [data.action.reshape(len(data.action), -1)[:, 0].tolist() for _, data in batches]


@pytest.mark.parametrize("table", ["counted", "episodes"])
def test_a_pass_over_a_checkpoint_gives_each_step_once(saved, table):
    def one_pass(**options):
        return actions(saved.batches(table, 6, view=views.NStep(2, 1), **options))

    assert np.concatenate(one_pass()).tolist() == list(range(200))
    for reuse in (None, 1, 5):
        shuffled = one_pass(seed=1, reuse=reuse)
        assert shuffled == one_pass(seed=1, reuse=reuse) != one_pass(seed=2, reuse=reuse)
        assert sorted(np.concatenate(shuffled)) == list(range(200))
        assert [len(batch) for batch in shuffled] == [6] * 33 + [2]
    odd = one_pass(seed=1, where=lambda sample: sample.data.action % 2 == 1, drop_remainder=True)
    assert np.shape(odd) == (16, 6)
    assert len({n for batch in odd for n in batch if n % 2}) == 96


def test_a_pass_leaves_out_windows_that_do_not_fit(saved):
    found = actions(saved.batches("counted", 7, view=views.Window(8, "skip"), seed=0))
    assert sorted(np.concatenate(found)) == [*range(1, 145), *range(154, 194)]


def test_the_first_checkpoint_format_opens_and_restores(tmp_path):
    expected = oracle.transitions(stacked_episodes(), 3, 0.5)
    with replaysvc.open_checkpoint(FORMAT_1) as checkpoint:
        samples = checkpoint.batches("stacks", 1, view=views.NStep(3, 0.5))
        found = [tree.map_structure(lambda array: array[0], data) for _, data in samples]
        lengths = [(x.steps, x.has_start, x.has_end) for x in episodes_of(checkpoint, "stacks")]
    assert_same_items(found, list(expected.values()))
    assert lengths == [(len(list(episode.steps())), True, True) for episode in stacked_episodes()]
    shutil.copytree(FORMAT_1, tmp_path / "data")
    with (
        replaysvc.serve(CONFIG, data_dir=tmp_path / "data") as server,
        replaysvc.connect(server.address, 30).batches("stacks", 5000) as batches,
    ):
        assert set(next(batches).data.action) == set(expected)


def test_a_restore_applies_a_new_size_and_ratio_in_steps(data_dir, tmp_path):
    shutil.copytree(data_dir, tmp_path / "data")
    changed = {**TABLES["counted"], "max_size": 64, "rate_limit": {"samples_per_insert": 2}}
    with replaysvc.serve(
        {"tables": TABLES | {"counted": changed}}, data_dir=tmp_path / "data"
    ) as server:
        replay = replaysvc.connect(server.address, 30)
        assert replay.tables()["counted"].size == 64
        assert replay.can_insert("counted")
        with replay.batches("counted", 100) as batches:
            assert next(batches).data.action.min() >= 136
    wider = {**TABLES["counted"], "extras": {"more": leaf()}}
    with pytest.raises(replaysvc.SpecError, match="--allow-discard counted"):
        replaysvc.serve({"tables": TABLES | {"counted": wider}}, data_dir=data_dir)


def test_the_commands_count_steps(replay, data_dir, saved, tmp_path):
    assert saved.tables["counted"].size == 200
    assert saved.statistics("counted").action.mean == pytest.approx(99.5)
    assert "table 'counted': 200 of 10,000 steps" in cli("inspect", data_dir).stdout
    status = json.loads(cli("status", replay.server_address, "--json").stdout)["tables"]["counted"]
    assert (status["size"], status["max_size"]) == (200, 10_000)
    (tmp_path / "replay.yaml").write_text(replaysvc.dump_config(replaysvc.Config(**CONFIG)))
    flags = "--server", replay.server_address, "--checkpoint", data_dir
    play = "--env", "CartPole-v1", "--table", "cartpole"
    result = cli("check", tmp_path / "replay.yaml", *flags, *play)
    assert result.returncode == 0, result.stdout
    assert "10,000 steps take about" in result.stdout


def test_the_metrics_count_steps(server):
    server.start({"counted": TABLES["counted"]}, keep=False)
    with replaysvc.connect(server.address, 30).adder("counted") as adder:
        add_counted(adder, 0, [64])
    eventually(lambda: server.metric("table_size", table="counted") == 64)
    assert server.metric("table_max_size", table="counted") == 10_000


def test_a_new_users_first_guesses_work():
    env = gymnasium.make("CartPole-v1")
    with replaysvc.serve(env) as server, replaysvc.connect(server) as replay:
        with replaysvc.gym.record(env, replay.buffer("steps")) as recorded:
            recorded.reset(seed=0)
            recorded.step(1)
        assert replay.sample("steps", 256, view=views.NStep(3, 0.9)).data.reward.sum() == 256
        assert next(replay.batches("steps", 256, seed=0)).data.action.all()


def test_inspect_and_passes_read_a_saved_buffer(tmp_path):
    buffer = replaysvc.Buffer(1000)
    with buffer.adder() as adder:
        add_counted(adder, 0, [3, 4])
    buffer.save(tmp_path)
    assert "table 'steps': 7 of 1,000 steps" in cli("inspect", tmp_path).stdout
    with replaysvc.open_checkpoint(tmp_path) as saved:
        assert [episode.steps for episode in episodes_of(saved, "steps")] == [3, 4]
