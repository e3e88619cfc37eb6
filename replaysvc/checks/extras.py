"""Checks a configuration against an example of the extras that an actor gives with each step."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from replaysvc.checks import timesteps
from replaysvc.checks.findings import Finding, difference
from replaysvc.columns.checking import Store, nest_store
from replaysvc.config.model import Table
from replaysvc.errors import SpecError
from replaysvc.gym.copies import copied
from replaysvc.gym.loading import import_named
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest


def load_example(name: str) -> Nest:
    """The value that `module:name` names, or that it returns if it is a function."""
    module, _, path = name.rpartition(":")
    if not module:
        raise SpecError(f"--extras is {name!r}, expected module:name")
    try:
        value = import_named(module, path)
        return copied(value() if callable(value) else value, "extras")
    except Exception as error:  # The user's code may raise anything.
        raise SpecError(f"extras {name!r}: {type(error).__name__}: {error}") from error


def check_extras(tables: Mapping[str, Table], example: Nest) -> list[Finding]:
    """Compares the example with each table that has extras. The rest may have other writers."""
    declared = {name: x.extras for name, x in tables.items() if nests.leaves(x.extras or ())}
    if not declared:
        return [Finding("no table declares extras to compare with")]
    return [x for name, spec in declared.items() for x in _table_findings(name, spec, example)]


def _table_findings(table: str, spec: Nest, example: Nest) -> list[Finding]:
    findings = []

    def compare(leaf: Leaf, label: str, value: Nest, row: None) -> None:
        for flaw in timesteps.leaf_flaws(leaf, value, label):
            findings.append(difference(table, flaw.field, flaw.expected, flaw.found))

    def store_for(leaf: Leaf, label: str) -> Store:
        return functools.partial(compare, leaf, label)

    try:
        # The adders' own walk, so that a nest passes here exactly if they take it.
        nest_store(spec, "extras", store_for)(example, None)
    except SpecError as error:
        findings.append(Finding(str(error), table, "extras"))
    return findings
