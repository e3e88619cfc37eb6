"""Importing this makes dm-acme 0.4.0 run on Python 3.11. Import it before `acme`."""

import importlib.util
import os
import sys
import types

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import reverb


class _Gym(types.ModuleType):
    __version__ = "0.26.2"  # Stable-Baselines3 records it in a saved model

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module("gymnasium"), name)


class _Launchpad(types.ModuleType):
    def register_stop_handler(self, handler):
        """EnvironmentLoop.run asks to be told when its program stops. There is no program."""

    unregister_stop_handler = register_stop_handler


# Acme imports both. Launchpad has no wheel for Python 3.11, and Gym has become Gymnasium.
for _stand_in in (_Launchpad("launchpad"), _Gym("gym")):
    if _stand_in.__name__ not in sys.modules and not importlib.util.find_spec(_stand_in.__name__):
        sys.modules[_stand_in.__name__] = _stand_in


class _Client(reverb.Client):
    def trajectory_writer(self, num_keep_alive_refs, *, get_signature_timeout_ms=None, **options):
        # Acme 0.4.0 passes a timeout that Reverb has since dropped.
        return super().trajectory_writer(num_keep_alive_refs, **options)


def acme_client(address):
    """A `reverb.Client` that Acme's adders accept."""
    return _Client(address)
