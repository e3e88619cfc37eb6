import pytest

from replaysvc.config.memory import estimate_bytes, format_bytes
from tests.config.samples import edited

PIXELS = {"shape": [84, 84, 4], "dtype": "uint8"}
STACK, FRAME = 84 * 84 * 4, 84 * 84


def bytes_an_item(table, edits):
    declared = edited({"extras": None, **edits}).tables[table]
    return estimate_bytes(declared) / declared.max_size


def test_a_small_transition_is_mostly_overhead():
    assert bytes_an_item("transitions", {}) == pytest.approx(1770, rel=0.15)


@pytest.mark.parametrize(
    ("table", "steps"), [("transitions", 1), ("sequences", 4), ("rollouts", 50)]
)
def test_a_large_observation_counts_once_a_step_and_a_stack_as_one_frame(table, steps):
    whole = bytes_an_item(table, {"environment.observation": PIXELS})
    stacked = bytes_an_item(table, {"environment.observation": PIXELS | {"frame_stack_axis": 2}})
    assert steps * STACK < whole < 1.1 * steps * STACK
    assert steps * FRAME < stacked < 1.3 * steps * FRAME


def test_state_that_is_kept_for_the_first_row_counts_once():
    state = {"extras": {"state": {"shape": 200, "dtype": "float32"}}}
    once = bytes_an_item("sequences", state | {"tables.sequences.sequence.first_row_only": "state"})
    assert bytes_an_item("sequences", state) - once >= 7 * 800


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (999_600, "1 MB"), (1_234e6, "1.23 GB")])
def test_sizes_read_well(count, text):
    assert format_bytes(count) == text
