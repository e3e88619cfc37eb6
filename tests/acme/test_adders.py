"""Our adders store what dm-acme's store, wherever Acme is right."""

import inspect

import numpy as np
import pytest
import reverb
import tensorflow as tf
import tree
from acme.adders import reverb as acme_adders
from acme.specs import EnvironmentSpec
from dm_env.specs import Array, BoundedArray, DiscreteArray
from hypothesis import given, settings
from hypothesis import strategies as st

import replaysvc
from replaysvc import adders
from tests.acme import stock
from tests.acme.stock import EXTRAS, SCALAR, SPEC, State
from tests.acme_setup import acme_client

pytestmark = pytest.mark.reverb

# Each example starts a server and runs Acme's slow adders.
fewer = settings(max_examples=settings.default.max_examples * 2 // 3)

KINDS = ["NStepTransitionAdder", "SequenceAdder", "EpisodeAdder"]
VECTOR, DOUBLE = Array((2,), np.float32), Array((), np.float64)
# The last two shapes are 1 KiB or more in most dtypes, and such columns are chunked differently.
ARRAYS = st.builds(
    Array,
    st.sampled_from([(), (1,), (3,), (2, 3), (256,), (16, 16, 4)]),
    st.sampled_from(["uint8", "float32", "int32", "int64", "bool", "float16", "float64", "int8"]),
)
NESTS = st.recursive(
    ARRAYS,
    lambda inner: st.one_of(
        st.dictionaries(st.sampled_from("zab"), inner, min_size=1),
        st.tuples(inner, inner),
        st.builds(State, inner, inner),
    ),
    max_leaves=3,
)
# A reward, the environment's discount and the agent's.
RETURNS = st.sampled_from(
    [
        (SCALAR, SCALAR, 0.5),
        (SCALAR, SCALAR, 1.0),
        (DOUBLE, DOUBLE, 0.5),
        (DOUBLE, SCALAR, 0.5),
        (VECTOR, SCALAR, 0.5),
        (SCALAR, VECTOR, 0.5),
        (VECTOR, VECTOR, np.array([0.5, 0.25])),
        ({"b": SCALAR, "a": VECTOR}, SCALAR, 0.5),
        ({"b": SCALAR, "a": VECTOR}, SCALAR, {"b": 0.5, "a": 0.25}),
        (SCALAR, {"b": SCALAR, "a": VECTOR}, 0.5),
        ((SCALAR, VECTOR), (SCALAR, SCALAR), (0.5, 1.0)),
        (State(SCALAR, VECTOR), State(SCALAR, VECTOR), State(0.25, 0.5)),
    ]
)


def total(item):
    """A priority that depends on every field, and on which field is which."""
    fields = (item.observation, item.action, item.reward, item.discount, item.extras)
    columns = enumerate(tree.flatten(fields), 1)
    return float(sum(weight * np.sum(column, dtype=float) for weight, column in columns))


class Case:
    """Random types, episodes and tables, given to the same kind of adder from both libraries."""

    def __init__(self, draw):
        reward, discount, self.agent_discount = draw(RETURNS)
        self.spec = EnvironmentSpec(draw(NESTS), draw(NESTS), reward, discount)
        self.extras = draw(st.sampled_from([(), EXTRAS, (VECTOR, Array((300,), np.int32))]))
        self.lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
        self.priorities = draw(st.sampled_from([[None], [total], [total, None]]))
        self.has_signature = draw(st.booleans())
        self.client = draw(st.sampled_from([str, replaysvc.connect, reverb.Client]))
        self.in_flight = draw(st.sampled_from([{}, {"max_in_flight_items": 1}]))

    def compare(self, kind, make, **signature_options):
        theirs, ours = getattr(acme_adders, kind), getattr(adders, kind)
        signature = theirs.signature(self.spec, self.extras, **signature_options)
        played = stock.episodes(self.lengths, self.spec, self.extras)
        fns = {
            side: {f"{side}{index}": fn for index, fn in enumerate(self.priorities)}
            for side in ("ours", "theirs")
        }
        names = [*fns["ours"], *fns["theirs"]]
        tables = [stock.queue(name, signature if self.has_signature else None) for name in names]
        with stock.stock_server(*tables) as address:
            stock.play(make(theirs, acme_client(address), priority_fns=fns["theirs"]), played)
            adder = make(ours, self.client(address), priority_fns=fns["ours"], **self.in_flight)
            stock.play(adder, played)
            for mine, other in zip(fns["ours"], fns["theirs"], strict=True):
                stock.assert_same(stock.drain(address, mine), stock.drain(address, other))


@fewer
@given(data=st.data(), steps=st.integers(1, 5))
def test_transitions_equal_acmes(data, steps):
    case = Case(data.draw)
    case.compare(
        "NStepTransitionAdder",
        lambda cls, client, **options: cls(client, steps, case.agent_discount, **options),
    )


ENDINGS = [{"end_of_episode_behavior": behavior} for behavior in acme_adders.EndBehavior] + [
    {},
    {"pad_end_of_episode": False},
    {"pad_end_of_episode": False, "break_end_of_episode": False},
    {"pad_end_of_episode": True, "break_end_of_episode": True},
]


@fewer
@given(
    data=st.data(), length=st.integers(1, 6), ending=st.sampled_from(ENDINGS), delta=st.booleans()
)
def test_sequences_equal_acmes(data, length, ending, delta):
    behavior = acme_adders.SequenceAdder(None, 1, 1, **ending)._end_of_episode_behavior.name
    # Acme pads and truncates wrongly when there are gaps between the windows.
    period = data.draw(st.integers(1, length + (3 if behavior in ("WRITE", "CONTINUE") else 0)))
    Case(data.draw).compare(
        "SequenceAdder",
        lambda cls, client, **options: cls(
            client, length, period, delta_encoded=delta, **ending, **options
        ),
        sequence_length=None if behavior == "TRUNCATE" else length,
    )


@fewer
@given(
    data=st.data(),
    spare=st.integers(0, 3),
    padding_fn=st.sampled_from([None, np.zeros, np.ones]),
    delta=st.booleans(),
)
def test_episodes_equal_acmes(data, spare, padding_fn, delta):
    case = Case(data.draw)
    longest = max(case.lengths) + 1 + spare
    case.compare(
        "EpisodeAdder",
        lambda cls, client, **options: cls(
            client, longest, delta, padding_fn=padding_fn, **options
        ),
        sequence_length=longest if padding_fn else None,
    )


def assert_same_signature(kind, *arguments):
    ours = getattr(adders, kind).signature(*arguments)
    theirs = getattr(acme_adders, kind).signature(*arguments)
    tf.nest.assert_same_structure(ours, theirs)
    assert stock.types_of(ours) == stock.types_of(theirs)


@fewer
@given(observation=NESTS, action=NESTS, returns=RETURNS, extras=st.just(()) | NESTS)
def test_signatures_equal_acmes(observation, action, returns, extras):
    spec = EnvironmentSpec(observation, action, *returns[:2])
    assert_same_signature("NStepTransitionAdder", spec, extras)
    for kind in KINDS[1:]:
        assert_same_signature(kind, spec, extras)
        assert_same_signature(kind, spec, extras, 7)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_signatures_take_tensors_and_arrays_for_specs(kind):
    spec = SPEC._replace(
        observations=[BoundedArray((2,), np.float32, 0, 1), tf.TensorSpec((3,), tf.bfloat16)],
        actions=DiscreteArray(3),
    )
    extras = {"logits": tf.ones(3), "state": State(np.zeros(2, np.float32), tf.zeros(2))}
    assert_same_signature(kind, spec, extras, 4)


@pytest.mark.parametrize("kind", KINDS)
def test_constructors_take_each_of_acmes_arguments(kind):
    parameters = inspect.signature(getattr(acme_adders, kind)).parameters.values()
    required = {"client": "localhost:1", "discount": 0.5}  # nothing connects before a step
    given = {
        p.name: required.get(p.name, 2) if p.default is p.empty else p.default for p in parameters
    }
    in_order = [given.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert isinstance(getattr(adders, kind)(*in_order, **given), adders.Adder)


def test_a_table_can_be_added_before_the_first_step():
    played = stock.episodes([4])
    with stock.stock_server(*map(stock.queue, ["priority_table", "second"])) as address:
        stored = []
        for library in (adders, acme_adders):
            adder = library.NStepTransitionAdder(acme_client(address), 2, 0.5)
            adder.add_priority_table("second", total)
            stock.play(adder, played)
            stored.append([stock.drain(address, name) for name in ("priority_table", "second")])
    assert [len(items) for items in stored[0]] == [5, 5]
    stock.assert_same(*stored)
