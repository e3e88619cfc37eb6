import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from replaysvc import Config, SpecError
from replaysvc.batches.statistics import Accumulator, FieldSurvey
from tests import model

VALUES = st.floats(-1e3, 1e3) | st.sampled_from([np.nan, np.inf, -np.inf])


def statistics_of(*blocks):
    accumulator = Accumulator(blocks[0].shape[1:])
    for block in blocks:
        accumulator.add(block)
    return accumulator.result()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays(float, (12, 2), elements=VALUES), st.lists(st.integers(0, 12), max_size=3))
def test_any_blocks_give_the_statistics_of_the_whole(rows, cuts):
    summary = statistics_of(*np.split(rows, sorted(cuts))).summary()
    finite = rows[np.isfinite(rows)]
    expected = (
        [finite.min(), finite.max(), finite.mean(), finite.std()] if len(finite) else [None] * 4
    )
    assert summary == pytest.approx(
        (*expected, np.isnan(rows).sum(), np.isinf(rows).sum()), abs=1e-6
    )


@pytest.mark.parametrize("first_row_only", [[], ["state"]])
@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize(
    "settings",
    [{"end_of_episode": end} for end in ("write", "truncate", "continue")] + [{"mask": True}],
)
def test_no_filler_and_no_padding_counts_as_a_step(settings, length, first_row_only):
    kind = {"length": length, "period": 1, "first_row_only": first_row_only, **settings}
    kind["pad_start"] = length // 2 * ("mask" in kind)
    environment = {"observation": model.leaf(3), "action": model.leaf(dtype="int32")}
    tables = {"t": {"sequence": kind, "max_size": 9}}
    config = Config(environment=environment, extras={"state": model.leaf(2)}, tables=tables)
    rng = np.random.default_rng(0)
    episodes = [model.Episode(rng, actions, terminal=actions % 2) for actions in (7, 1, 4)]
    items = model.sequences(episodes, **kind)
    survey = FieldSurvey(config.tables["t"].item_spec, config.tables["t"])
    for item in items:
        survey.add(model.stack([item]))
    # No real action, reward or state of the model's is zero.
    for pick in (lambda x: x.action, lambda x: x.reward, lambda x: x.extras["state"]):
        values = np.concatenate([np.ravel(pick(item)) for item in items])
        assert pick(survey.result()).count.sum() == np.count_nonzero(values)
        assert pick(survey.result()).summary().mean == pytest.approx(values[values != 0].mean())


def test_a_large_mean_costs_no_digits():
    blocks = np.split(1e9 + np.tile([-1.0, 1.0], 50), 20)
    assert statistics_of(*blocks).deviation == pytest.approx(1)


def test_normalizing_suits_each_library_and_spares_a_constant():
    import jax
    import tensorflow as tf

    torch = pytest.importorskip("torch")

    rows = np.uint8([[0, 7], [4, 7]])
    normalize = statistics_of(rows).normalize
    results = normalize(rows), jax.jit(normalize)(rows), normalize(torch.tensor(rows))
    for result in (*results, tf.function(normalize)(tf.constant(rows))):
        np.testing.assert_array_equal(result, np.float32([[-1, 0], [1, 0]]), strict=True)
    with pytest.raises(SpecError, match=r"shape \(2, 1\): it must end in \(2,\)"):
        normalize(rows[:, :1])
