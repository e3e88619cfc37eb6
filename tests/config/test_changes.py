import numpy as np
import pytest

from replaysvc.config import items
from replaysvc.config.changes import compare, compare_signature
from replaysvc.specs.nests import Leaf
from tests.config.samples import edited

ALL = "breaks actors, learners, stored data"
FLAG = {"dtype": "bool"}


@pytest.mark.parametrize(
    ("path", "value", "field", "verdict"),
    [
        ("tables.new", {"signature": "unchecked", "max_size": 1}, "", "safe"),
        ("tables.rollouts", None, "", ALL),
        ("tables.transitions.max_size", 5, "max_size", "safe"),
        ("tables.transitions.sampler", {"prioritized": 1}, "sampler", "safe"),
        ("tables.transitions.rate_limit", {"min_size": 9}, "rate_limit.min_size", "safe"),
        ("tables.transitions.queue", True, "queue", "breaks actors, learners"),
        ("tables.transitions.n_step.steps", 3, "n_step.steps", "breaks actors, stored data"),
        ("tables.transitions.n_step.discount", 0.9, "n_step.discount", ALL),
        ("tables.sequences.sequence.length", 9, "sequence.length", ALL),
        ("tables.sequences.sequence.period", 2, "sequence.period", "breaks actors"),
        ("tables.sequences.sequence.mask", True, "sequence.mask", ALL),
        ("tables.sequences.sequence.end_of_episode", "truncate", "sequence.end_of_episode", ALL),
        ("tables.rollouts.episode.max_length", 99, "episode.max_length", "safe"),
        ("tables.rollouts.episode.max_length", 9, "episode.max_length", "breaks actors"),
        ("tables.rollouts", {"n_step": {"steps": 1, "discount": 1}, "max_size": 8}, "kind", ALL),
        ("environment.observation.dtype", "float64", "observation", ALL),
        ("environment.observation.frame_stack_axis", 0, "observation", ALL),
        ("environment.action.maximum", 2, "action.maximum", "breaks learners"),
        ("environment.action.minimum", 0, "action.minimum", "breaks actors"),
        ("extras.done", FLAG, "extras['done']", ALL),
    ],
)
def test_each_change_names_whom_it_breaks(path, value, field, verdict):
    changes = compare(edited({}), edited({path: value}))
    assert {(change.field, change.verdict) for change in changes} == {(field, verdict)}


def test_a_padded_start_turns_on_the_mask_and_spares_items_that_have_one():
    masked = edited({"tables.sequences.sequence.mask": True})
    padded = edited({"tables.sequences.sequence.pad_start": 1})
    assert [(x.field, x.verdict) for x in compare(masked, padded)] == [
        ("sequence.pad_start", "breaks actors, learners")
    ]
    assert ("sequence.mask", ALL) in [(x.field, x.verdict) for x in compare(edited({}), padded)]


def test_the_same_meaning_in_other_words_is_no_change():
    spelt_out = {"tables.transitions.rate_limit": {"min_size": 1}, "environment.action.shape": 6}
    assert compare(edited({"extras": None}), edited({"extras": {}, **spelt_out})) == []


def test_every_change_is_reported_with_both_values():
    new = edited({"environment.observation.shape": 18, "tables.transitions.max_size": 2000})
    assert [str(change) for change in compare(edited({}), new)][:2] == [
        f"table 'transitions': observation was float32[17], is now float32[18] ({ALL})",
        "table 'transitions': max_size was 1000, is now 2000 (safe)",
    ]


def test_a_reward_type_that_gives_the_same_return_spares_stored_transitions():
    old, new = (edited({"environment.reward": {"dtype": name}}) for name in ("int8", "int16"))
    verdicts = {change.table: change.verdict for change in compare(old, new)}
    assert verdicts == {"transitions": "breaks actors", "sequences": ALL, "rollouts": ALL}


def test_swapped_fields_of_a_named_tuple_break_everyone():
    old, new = (
        edited({"extras": {"namedtuple": "State", "fields": dict.fromkeys(order, FLAG)}})
        for order in ("ab", "ba")
    )
    assert {change.verdict for change in compare(old, new)} == {ALL}


def test_a_bare_signature_is_compared_as_reverb_holds_it():
    table = edited({"environment.observation.frame_stack_axis": 0}).tables["sequences"]
    signature = items.stored_spec(table.item_spec)
    assert compare_signature("t", signature, table) == []
    assert compare_signature("t", None, table) == []
    [change] = compare_signature("t", signature._replace(reward=Leaf((8,), np.dtype(float))), table)
    assert change[:4] == ("t", "reward", "float64[8]", "float32[8]")
    assert change.breaks_stored_data
