"""Checks a configuration against a real environment: its specs, then what it does when played."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import dm_env
import numpy as np

from replaysvc.checks import timesteps
from replaysvc.checks.findings import Finding, Severity, difference
from replaysvc.checks.random_values import random_nest
from replaysvc.checks.rehearsal import rehearsal_adder
from replaysvc.config.model import Environment, Table
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.differences import nest_differences
from replaysvc.specs.messages import cause_of
from replaysvc.specs.nests import Leaf, Nest


def check_environment(
    tables: Mapping[str, Table], env: dm_env.Environment, episodes: int, max_steps: int, seed: int
) -> list[Finding]:
    """Plays `episodes` episodes of random actions, each cut short after `max_steps` steps.

    While every episode was too short for some table, it plays on, for `episodes * max_steps` steps.
    """
    tables = {name: table for name, table in tables.items() if table.kind}
    if not tables:
        return [Finding("no table declares an environment to compare with")]
    try:
        actual = Environment.from_specs(env)
    except Exception as error:  # The user's code may raise anything.
        return [Finding(f"its specs cannot be read: {cause_of(error)}")]
    with contextlib.ExitStack() as stack:
        players = [
            stack.enter_context(contextlib.closing(_Rehearsal(name, table, actual, seed)))
            for name, table in tables.items()
        ]
        general = list(_play(env, actual.action, players, episodes, max_steps, seed))
        if absent := sorted(getattr(env, "absent_agents", ())):
            message = (
                f"the agents {absent} do not play in every step, and a table of all agents would "
                "store padding as their steps: give each agent an adder of its own"
            )
            general.insert(0, Finding(message, severity="warning"))
        return [finding for player in players for finding in player.findings()] + general


def _play(
    env: dm_env.Environment,
    action_spec: Nest,
    players: list[_Rehearsal],
    episodes: int,
    max_steps: int,
    seed: int,
) -> Iterator[Finding]:
    generator, steps, ended = np.random.default_rng(seed), 0, 0
    for episode in itertools.count(1):
        for step in range(max_steps + 1):
            moment = f"episode {episode}, step {step}"
            action = random_nest(action_spec, generator) if step else None
            call = "step()" if step else "reset()"
            try:
                timestep = _as_dm_timestep(env.step(action) if step else env.reset())
            except Exception as error:  # The user's code may raise anything.
                yield Finding(f"{call} raised {cause_of(error)} ({moment})")
                return
            expected, found = ("MID or LAST" if step else "FIRST"), _step_type(timestep)
            if found not in expected.split(" or "):
                message = f"{call} gave {found}, expected {expected} ({moment})"
                yield Finding(message, None, "step_type", expected, found)
                return
            for player in players:
                player.observe(action, timestep, moment)
            steps += step > 0
            if timestep.last():
                ended += 1
                break
        is_starved = any(player.is_starved for player in players)
        if episode >= episodes and not (is_starved and steps < episodes * max_steps):
            break
    if not ended:
        message = f"no episode ended within {max_steps} steps, so no ending was checked"
        yield Finding(f"{message}: raise --max-steps", severity="warning")
    yield Finding(f"played {steps} steps in {episode} episodes, seed {seed}", severity="note")


def _as_dm_timestep(timestep: Any) -> Any:
    """TF-Agents has a `TimeStep` of its own, with the same fields."""
    if set(getattr(timestep, "_fields", ())) == set(dm_env.TimeStep._fields):
        return dm_env.TimeStep(**timestep._asdict())
    return timestep


def _step_type(timestep: Any) -> str:
    if not isinstance(timestep, dm_env.TimeStep):
        return f"a {type(timestep).__name__} in place of a TimeStep"
    try:
        return str(dm_env.StepType(int(timestep.step_type)).name)
    except (TypeError, ValueError):
        return "an unknown step type"


class _Rehearsal:
    """One table's view of the episodes. Each kind of flaw is reported once, with a count."""

    def __init__(self, name: str, table: Table, actual: Environment, seed: int) -> None:
        assert table.environment is not None
        self._name = name
        self._declared = table.environment
        self._of_specs = list(_spec_findings(name, self._declared, actual))
        fields = (x.field or "" for x in _differences(name, self._declared, actual))
        self._action_fits = not any(field.startswith("action") for field in fields)
        self._extras = random_nest(table.extras, np.random.default_rng(seed))
        self._first_seen: dict[tuple[str, str], tuple[Finding, str]] = {}
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        # Not strict: bounds and NaN are checked here, for every field and not only the first.
        self._adder = rehearsal_adder({name: table}, strict=False)
        self._is_adding = False
        self._episodes = self._steps = self._longest = 0

    @property
    def is_starved(self) -> bool:
        """Whether every episode so far has ended before it filled one of the table's windows."""
        return 0 < self._episodes == self._adder.stats().episodes_too_short

    def observe(self, action: Nest, timestep: Any, moment: str) -> None:
        flaws = list(timesteps.timestep_flaws(self._declared, timestep))
        for field, aspect, expected, found in flaws:
            self._note((field, aspect), difference(self._name, field, expected, found), moment)
        try:
            self._add(action, timestep)
        except SpecError as error:
            self._is_adding = False
            is_explained = any(flaw.aspect in ("form", "finite") for flaw in flaws)
            if self._action_fits and not is_explained:
                reason = str(error).removeprefix(f"table {self._name!r}: ")
                finding = Finding(f"the adder refused a step: {reason}", self._name)
                self._note(("", reason.split(" ")[0]), finding, moment)

    def findings(self) -> Iterator[Finding]:
        yield from self._of_specs
        known = {(finding.field, finding.found) for finding in self._of_specs}
        for kind, (finding, moment) in self._first_seen.items():
            if (finding.field, finding.found) not in known:
                more = self._counts[kind] - 1
                when = f"{moment}, and {more} more" if more else moment
                yield dataclasses.replace(finding, message=f"{finding.message} ({when})")
        if short := self._adder.stats().episodes_too_short:
            message = (
                f"{short} of {self._episodes} episodes were shorter than a window, and gave no item"
            )
            severity: Severity = "error" if self.is_starved else "warning"
            fix = f"the longest had {self._longest} steps. Lower `length`, or use zero_pad"
            yield Finding(f"{message}: {fix}", self._name, "sequence.length", severity=severity)

    def close(self) -> None:
        self._adder.close()

    def _add(self, action: Nest, timestep: Any) -> None:
        if timestep.first():
            self._adder.reset()
            self._episodes, self._steps = self._episodes + 1, 0
            self._is_adding = True
            self._adder.add_first(timestep)
        elif self._is_adding:
            self._adder.add(action, timestep, self._extras)
            self._steps += 1
            self._longest = max(self._longest, self._steps)

    def _note(self, kind: tuple[str, str], finding: Finding, moment: str) -> None:
        self._first_seen.setdefault(kind, (finding, moment))
        self._counts[kind] += 1


def _differences(table: str, declared: Environment, actual: Environment) -> Iterator[Finding]:
    for key, expected in declared:
        own_leaves = dict(nests.labelled_leaves(expected, key))
        labelled = nests.labelled_leaves(getattr(actual, key), key)
        comparable = [_as_declared(leaf, own_leaves.get(label), key) for label, leaf in labelled]
        found = nests.builder(getattr(actual, key))(comparable)
        for mismatch in nest_differences(expected, found, key):
            yield difference(table, *mismatch)


def _spec_findings(table: str, declared: Environment, actual: Environment) -> Iterator[Finding]:
    yield from _differences(table, declared, actual)
    for key, expected in declared:
        own_leaves = dict(nests.labelled_leaves(expected, key))
        for label, leaf in nests.labelled_leaves(getattr(actual, key), key):
            if label in own_leaves and own_leaves[label].shape == leaf.shape:
                yield from _bound_findings(table, label, own_leaves[label], leaf)


def _as_declared(leaf: Leaf, declared: Leaf | None, key: str) -> Leaf:
    """The environment's leaf, with what specs cannot express filled in from the declared one."""
    if declared is None or len(declared.shape) != len(leaf.shape):
        return leaf
    if any(own not in (None, size) for own, size in zip(declared.shape, leaf.shape, strict=True)):
        return leaf
    is_cast = key in ("reward", "discount") and timesteps.holds_kind(declared.dtype, leaf.dtype)
    return dataclasses.replace(declared, dtype=declared.dtype if is_cast else leaf.dtype)


def _bound_findings(table: str, label: str, declared: Leaf, actual: Leaf) -> Iterator[Finding]:
    """Compares the bounds that both sides give."""
    ours = timesteps.stored_bounds(declared)
    theirs = timesteps.stored_bounds(dataclasses.replace(actual, dtype=declared.dtype))
    bounds = zip(("minimum", "maximum"), ours, theirs, (-1, 1), strict=True)
    for key, own, other, outwards in bounds:
        own, other = np.broadcast_arrays(own, other)
        both = np.isfinite(own) & np.isfinite(other)
        severity: Severity = "error"
        wrong = both & (outwards * other > outwards * own)
        if not wrong.any() and label.startswith("action"):
            # A learner that trusts the file would choose actions that the environment refuses.
            severity, wrong = "warning", both & (other != own)
        if wrong.any():
            expected, found = (f"{bound[wrong][0]:.8g}" for bound in (own, other))
            yield difference(table, f"{label}.{key}", expected, found, severity)
