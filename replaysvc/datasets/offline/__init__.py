"""Checkpoints as data, with no server."""

from replaysvc.datasets.offline.saved import SavedTable as SavedTable  # old pickles name it here
