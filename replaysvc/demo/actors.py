"""The demo's actors: processes that play, and add what they see to replay."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from typing import Any

import numpy as np

from replaysvc.client import connect
from replaysvc.demo.catch import ACTIONS, Catch
from replaysvc.demo.network import Array, q_values
from replaysvc.errors import ReplayError

TABLE = "transitions"
_EXPLORATION = 0.1


def play(env: Catch, weights: Any, adder: Any = None, random: Any = None) -> bool:
    """Plays one episode, and says whether the ball was caught. With an adder, it also explores."""
    timestep = env.reset()
    if adder:
        adder.add_first(timestep)
    while not timestep.last():
        if adder and random.random() < _EXPLORATION:
            action = random.integers(ACTIONS)
        else:
            action = q_values(weights, timestep.observation).argmax()
        timestep = env.step(action)
        if adder:
            adder.add(action, timestep)
    return bool(timestep.reward > 0)


def _act(address: str, shared_weights: Any, seed: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # On a slow machine an actor would warn that it waits for the learner, which is expected.
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    weights = np.frombuffer(shared_weights, np.float32)
    env, random = Catch(seed), np.random.default_rng([seed, 1])
    with connect(address) as replay, replay.adder(TABLE) as adder:
        while True:
            play(env, weights, adder, random)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class Actors:
    """Processes that play with whatever is in `weights`, from entering until leaving."""

    def __init__(self, address: str, count: int, weights: Array) -> None:
        context = multiprocessing.get_context("spawn")
        # No lock: a step taken on half-updated weights does no harm.
        shared = context.RawArray(ctypes.c_float, len(weights))
        self.weights = np.frombuffer(memoryview(shared), np.float32)
        self.weights[:] = weights
        self._processes = [
            context.Process(target=_act, args=(address, shared, seed), daemon=True)
            for seed in range(1, count + 1)
        ]

    def __enter__(self) -> Actors:
        # Ctrl-C reaches the whole process group. The actors inherit this signal mask, so only the
        # parent reacts. The resource tracker starts first, because starting it clears the mask.
        multiprocessing.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for process in self._processes:
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        return self

    def check(self) -> None:
        for process in self._processes:
            if process.exitcode is not None:
                raise ReplayError(f"an actor stopped with exit status {process.exitcode}")

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.terminate()
            process.join()
