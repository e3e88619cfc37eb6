"""Importing this makes dm-acme 0.4.0 run on Python 3.11. Import it before `acme`."""

import importlib.util
import os
import sys
import types

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import reverb

# Acme imports Launchpad, which has no wheel here. Only its distributed programs call it.
if "launchpad" not in sys.modules and importlib.util.find_spec("launchpad") is None:
    sys.modules["launchpad"] = types.ModuleType("launchpad")


class _Client(reverb.Client):
    def trajectory_writer(self, num_keep_alive_refs, *, get_signature_timeout_ms=None, **options):
        # Acme 0.4.0 passes a timeout that Reverb has since dropped.
        return super().trajectory_writer(num_keep_alive_refs, **options)


def acme_client(address):
    """A `reverb.Client` that Acme's adders accept."""
    return _Client(address)
