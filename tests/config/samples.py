"""Configurations that several test files start from."""

import copy

from hypothesis import strategies as st

from replaysvc.config.model import Config
from replaysvc.specs import nests

DOCUMENT = {
    "environment": {
        "observation": {"shape": [17], "dtype": "float32"},
        "action": {"shape": [6], "dtype": "float32", "minimum": -1, "maximum": 1},
    },
    "extras": {"log_prob": {"shape": [], "dtype": "float32"}},
    "tables": {
        "transitions": {"n_step": {"steps": 5, "discount": 0.99}, "max_size": 1000},
        "sequences": {"sequence": {"length": 8, "period": 4}, "max_size": 100},
        "rollouts": {"episode": {"max_length": 50}, "max_size": 8},
    },
}


def edited(edits: dict) -> Config:
    """DOCUMENT with values set by dotted path. None removes a key."""
    document = copy.deepcopy(DOCUMENT)
    for path, value in edits.items():
        *parents, key = path.split(".")
        node = document
        for parent in parents:
            node = node[parent]
        if value is None:
            del node[key]
        else:
            node[key] = value
    return Config(**document)


# Among them, words that YAML or our own format could take for something else.
_awkward = ["shape", "dtype", "fields", "namedtuple", "on", "1e6", "null", "<<", "a: b", "é", "0"]
_leaves = st.fixed_dictionaries(
    {"shape": st.lists(st.integers(0, 3), max_size=2), "dtype": st.sampled_from(nests.DTYPE_NAMES)}
)
nest_documents = st.recursive(
    _leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from(_awkward), parts, max_size=3)
        | st.fixed_dictionaries(
            {
                "namedtuple": st.sampled_from(["State", "Null"]),
                "fields": st.dictionaries(st.sampled_from(["z", "a", "shape"]), parts),
            }
        )
    ),
    max_leaves=5,
)
