"""What a table holds, read through the public calls alone."""

import numpy as np
import tree

import replaysvc


def transitions(replay, table="demos"):
    """All of a step table's, in stored order."""
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        (sample,) = saved.batches(table, saved.tables[table].size)
    return sample.data


def assert_same(found, expected):
    """Equal nests of equal arrays, of the same dtypes."""
    tree.assert_same_structure(found, expected)
    for (path, ours), theirs in zip(
        tree.flatten_with_path(found), tree.flatten(expected), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, err_msg=str(path), strict=True)


def joined(nests, rows=slice(None)):
    return tree.map_structure(lambda *parts: np.concatenate([x[rows] for x in parts]), *nests)
