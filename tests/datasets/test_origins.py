"""Each step's actor and version, the bound on their lag, and the choice of extras."""

import concurrent.futures
import pickle
import threading

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout, SpecError, testing, views
from replaysvc.adders.watching.origins import actor_id
from tests.harness import PATIENCE, running_server

SCALAR = {"shape": [], "dtype": "float32"}
KINDS = {
    "steps": {"steps": {}},
    "n_step": {"n_step": {"steps": 2, "discount": 1.0, "short_starts": False}},
    "sequence": {"sequence": {"length": 4, "period": 2}},
    "truncated": {"sequence": {"length": 4, "period": 2, "end_of_episode": "truncate"}},
    "episode": {"episode": {"max_length": 20}},
}
APART = {"length": 4, "period": 4}
ONE_STEP = {"n_step": {"steps": 1, "discount": 1.0}, "max_size": 1000}
CONFIG = {
    "weights": ["policy", "critic"],
    "environment": {"observation": SCALAR, "action": SCALAR},
    "extras": {"log_prob": SCALAR},
    "tables": {
        **{name: {**kind, "max_size": 1000, "origin": "policy"} for name, kind in KINDS.items()},
        **{
            name: {"sequence": {**APART, **more}, "max_size": 9, "origin": "policy"}
            for name, more in {
                "apart": {},
                "apart_truncated": {"end_of_episode": "truncate"},
                "first_row": {"first_row_only": ["policy_version"]},
            }.items()
        },
        "queue": {**ONE_STEP, "queue": True, "origin": "policy"},
        "demos": {**ONE_STEP, "extras": []},
        "groups": {"signature": {"x": SCALAR}, "max_size": 9, "queue": True, "origin": "policy"},
    },
}


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, PATIENCE) as replay:
        for table in replay.tables():
            replay.clear(table)
        yield replay


def publish(replay):
    return replay.weights("policy").publish(0.0)


def play(adder, steps=5, extras=None):
    """Each action is the version that it was taken with."""
    adder.add_first(dm_env.restart(0.0))
    for t in range(steps):
        make = dm_env.termination if t == steps - 1 else dm_env.transition
        given = {"log_prob": 1.0} if extras is None else extras
        adder.add(adder.policy_version, make(1.0, 0.0), given)
    adder.flush()


@pytest.mark.parametrize("table", KINDS)
def test_steps_carry_their_actor_and_the_version_last_fetched(replay, address, table):
    actor = replaysvc.connect(address, PATIENCE)
    with actor.adder(table, name="actor-3") as adder:
        first = publish(replay)
        play(adder)
        actor.weights("policy").latest()
        actor.weights("critic").publish(0.0)
        play(adder)
        adder.policy_version = 10**6
        play(adder)
        adder.policy_version = None
        assert adder.policy_version == first
    data = next(replay.batches(table, 512)).data
    is_step = data.extras["log_prob"] == 1
    assert set(data.action[is_step]) == {0, first, 10**6}
    assert np.array_equal(data.extras["policy_version"], data.action)
    assert np.array_equal(data.extras["actor"], is_step * actor_id("actor-3"))
    testing.assert_matches(next(testing.fake_batches(CONFIG, table, 512)), CONFIG, table, 512)


def test_each_thread_stamps_the_weights_that_it_acts_with(replay, address):
    shared, weights = replay, replay.weights("policy")
    pools = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(5)]
    actor, second, learner, follower, refresher = (
        lambda function, pool=pool: pool.submit(function).result() for pool in pools
    )

    def stamp():
        with shared.adder("queue") as adder:
            play(adder, 1)
        with shared.batches("queue", 1) as batches:
            return next(batches).data.extras["policy_version"].item()

    first = learner(lambda: publish(shared))
    assert follower(stamp) == first  # it shares the learner's model
    actor(weights.latest)
    for _ in range(9):
        learner(lambda: publish(shared))
    assert (actor(stamp), follower(stamp), learner(stamp)) == (first, first, first + 9)
    second(weights.wait)
    assert (actor(stamp), second(stamp)) == (first, first + 9)
    publish(replaysvc.connect(address))
    second(lambda: weights.latest(newer_than=first + 9))
    assert (actor(stamp), second(stamp)) == (first, first + 10)
    refresher(lambda: weights.latest(newer_than=first))  # it adds nothing: it fetches for others
    assert actor(stamp) == first + 10


def test_a_version_that_was_never_published_is_not_fresh(replay):
    newest = publish(replay)
    with replay.adder("n_step") as adder:
        play(adder)
        adder.policy_version = newest + 1000  # as in a dataset from another run
        play(adder)
    assert set(next(replay.batches("n_step", 64, max_policy_lag=5)).data.action) == {newest}


def test_a_vector_adder_stamps_every_environment_and_a_pickled_client_starts_at_0(replay):
    version = publish(replay)
    assert pickle.loads(pickle.dumps(replay.adder("queue"))).policy_version == 0
    with replay.vector_adder("queue", 3, name="many") as adder:
        zeros = np.zeros(3)
        adder.add_first(zeros)
        adder.add(zeros, zeros, zeros, [True] * 3, [False] * 3, extras={"log_prob": zeros})
    extras = next(replay.batches("queue", 3)).data.extras
    assert extras["policy_version"].tolist() == [version] * 3
    assert extras["actor"].tolist() == [actor_id("many")] * 3


@pytest.mark.parametrize("table", ["n_step", "sequence", "episode"])
def test_insert_keeps_the_origin_that_items_have_and_else_gives_its_own(replay, table):
    items = next(testing.fake_batches(CONFIG, table, 1)).data
    replay.insert(table, items)
    stored = next(replay.batches(table, 1)).data.extras["policy_version"]
    assert np.array_equal(stored, items.extras["policy_version"])
    replay.clear(table)
    version = publish(replay)
    replay.insert(table, items._replace(extras={"log_prob": items.extras["log_prob"]}))
    assert (next(replay.batches(table, 1)).data.extras["policy_version"] == version).all()


@pytest.mark.parametrize(
    ("table", "view"), [*((table, None) for table in KINDS), ("steps", views.Window(3))]
)
def test_no_sample_is_further_behind_than_the_bound(replay, address, table, view):
    with replay.adder(table) as adder:
        for _ in range(4):
            newest = publish(replay)
            play(adder)
    with replay.batches(table, 64, view=view, max_policy_lag=1) as batches:

        def versions():
            data = next(batches).data
            assert len(data.action) == 64
            return set(data.action[data.extras["log_prob"] == 1])

        assert versions() == {newest - 1, newest}
        assert batches.samples_too_old > 20
        publish(replaysvc.connect(address))  # by another client, as another process would
        assert versions() == {newest}


def test_a_window_is_as_old_as_its_oldest_step(replay):
    with replay.adder("episode") as adder:
        publish(replay)
        adder.add_first(dm_env.restart(0.0))
        adder.add(0, dm_env.transition(0.0, 0.0), {"log_prob": 0})
        newest = publish(replay)
        adder.add(0, dm_env.termination(0.0, 0.0), {"log_prob": 0})
        play(adder, steps=3)
    data = next(replay.batches("episode", 32, max_policy_lag=0)).data
    assert (data.action == [newest] * 3 + [0]).all()


@pytest.mark.parametrize("table", ["apart", "apart_truncated", "first_row"])
def test_a_sequence_with_no_step_does_not_pass_for_fresh(replay, table):
    with replay.adder(table) as adder:
        publish(replay)
        play(adder, steps=8)  # so the last row is a window by itself
        version = publish(replay)
        play(adder, steps=3)
    with replay.batches(table, 50, max_policy_lag=0) as batches:
        assert set(next(batches).data.action[:, 0]) == {version}


def test_a_queue_loses_only_the_old_and_the_wait_for_fresh_data_says_so(replay, address):
    with replay.adder("queue") as adder:
        publish(replay)
        play(adder, 7)
        newest = publish(replay)
        play(adder, 3)
        with replaysvc.connect(address, 1).batches("queue", 4, max_policy_lag=0) as batches:
            reason = f"fresh data: \\d samples were not from versions {newest} to {newest} of"
            with pytest.raises(ReplayTimeout, match=reason):
                next(batches)
            threading.Timer(0.1, play, [adder, 6]).start()
            assert [next(batches).data.action.tolist() for _ in range(2)] == [[newest] * 4] * 2
            assert batches.samples_too_old == 7
        adder.flush()
    assert replay.tables()["queue"].size == 1


def test_inserted_groups_go_through_a_queue_with_a_bound(replay):
    for x in range(3):
        newest = publish(replay)
        replay.insert("groups", {"x": [x, x]})
    data = next(replay.batches("groups", 4, max_policy_lag=1)).data
    assert data["x"].tolist() == [1, 1, 2, 2]
    assert data["extras"]["policy_version"].tolist() == [newest - 1] * 2 + [newest] * 2


def test_demonstrations_mix_with_fresh_online_data_that_has_more_extras(replay):
    mix = {"demos": 0.5, "steps": 0.5}
    with replay.adder("demos") as adder:
        play(adder, extras=())
    with replay.adder("steps") as adder:
        for _ in range(2):
            newest = publish(replay)
            play(adder)
    with pytest.raises(SpecError, match=r"extras=\[\] chooses"):
        replay.batches(mix, 8)
    with pytest.raises(SpecError, match="table 'demos': extras names 'log_prob'"):
        replay.batches(mix, 8, extras=["log_prob"])
    with replay.batches(mix, 32, extras=[], max_policy_lag=0) as batches:
        data = next(batches).data
    assert data.extras == batches.spec.data.extras == ()
    assert sorted(data.action) == [0] * 16 + [newest] * 16


@pytest.mark.parametrize("reader", ["batches", "dataset", "jax_batches", "torch_dataset", "acme"])
def test_every_reader_takes_both_options(replay, reader):
    pytest.importorskip({"jax_batches": "jax", "torch_dataset": "torch"}.get(reader, "tensorflow"))
    with replay.adder("truncated") as adder:
        for _ in range(2):
            newest = publish(replay)
            play(adder)
    options = {"extras": "policy_version", "max_policy_lag": 0}
    if reader == "acme":
        make = replaysvc.datasets.make_reverb_dataset
        batches = make(replay, 16, table="truncated", postprocess=lambda x: x, **options)
    else:
        batches = getattr(replay, reader)("truncated", 16, **options)
    extras = next(iter(batches)).data.extras
    assert list(extras) == ["policy_version"]
    assert set(np.asarray(extras["policy_version"]).ravel()) == {0, newest}


def test_a_checkpoint_is_read_with_both_options(tmp_path):
    with running_server(CONFIG, data_dir=tmp_path) as server:
        replay = replaysvc.connect(server.address, PATIENCE)
        with replay.adder("steps") as adder:
            for _ in range(3):
                publish(replay)
                play(adder)
    with replaysvc.open_checkpoint(tmp_path) as saved:
        (batch,) = saved.batches("steps", 99, extras=["log_prob"], max_policy_lag=1)
    assert sorted(batch.data.action) == [2] * 5 + [3] * 5
    assert list(batch.data.extras) == ["log_prob"]


def test_mistakes_are_named(replay):
    with pytest.raises(SpecError, match=r"'demos' stores none: declare .* `origin: policy`"):
        replay.batches("demos", 1, max_policy_lag=1)
    with pytest.raises(SpecError, match="max_policy_lag is -1"):
        replay.batches("steps", 1, max_policy_lag=-1)
    with pytest.raises(SpecError, match="did you mean 'log_prob'"):
        replay.batches("steps", 1, extras=["logprob"])
    with pytest.raises(SpecError, match=r"set adder\.policy_version"):
        play(replay.adder("steps"), extras={"log_prob": 0, "policy_version": 1})
    with pytest.raises(SpecError, match="need the same `origin`"):
        play(replay.adder(["queue", "demos"]))
    with pytest.raises(SpecError, match=r"policy_version is 1\.5"):
        replay.adder("steps").policy_version = 1.5


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({**ONE_STEP, "origin": "actor"}, r"origin: is not one of .* `weights: \[.*, actor\]`"),
        ({**ONE_STEP, "extras": {"actor": SCALAR}}, "origin: needs the key 'actor'"),
        ({**ONE_STEP, "extras": SCALAR}, "origin: is kept in extras"),
        ({"signature": "unchecked", "max_size": 1}, "origin: .* must be a mapping"),
    ],
)
def test_a_table_that_cannot_store_origins_is_refused(table, message):
    with pytest.raises(SpecError, match=message):
        replaysvc.Config.model_validate({**CONFIG, "tables": {"t": {"origin": "policy", **table}}})
