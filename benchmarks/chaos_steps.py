"""The clients of `python -m benchmarks.chaos --steps`, which the faults kill too.

Actors write a step table on two shards, and learners follow it. At the end every learner must hold
each flushed step exactly once, and no transition may span a gap.
"""

import itertools
import logging
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy as np

import replaysvc
from replaysvc import views
from tests.datasets.step_tables.oracle import COUNTED
from tests.harness import PATIENCE, eventually

CONFIG = {
    "tables": {
        "steps": {
            "steps": {},
            "environment": COUNTED,
            "max_size": 5_000_000,
            "sampler": {"prioritized": 0.6},
        }
    }
}
SPAWN = multiprocessing.get_context("spawn")
ACTORS, LEARNERS, ENVS = 2, 2, 3
# A step's action is its number: these many for each environment of each life of an actor.
NUMBERS, TICKS_A_FLUSH, MOST_LIVES = 10**6, 10, 1000
LENGTHS = np.array([1, 7, 100])


def act(addresses, beat, done, life, flushed):
    never = np.zeros(ENVS, bool)
    with replaysvc.connect(addresses, PATIENCE).buffer(
        "steps", num_envs=ENVS, autoreset_mode="disabled"
    ) as buffer:
        for t in itertools.takewhile(lambda _: not done.value, itertools.count()):
            now = (life * ENVS + np.arange(ENVS)) * NUMBERS + t
            buffer.add(now, now, np.ones(ENVS), now + 1, (t + 1) % LENGTHS == 0, never)
            if t % TICKS_A_FLUSH == 0:
                buffer.flush()
                flushed[life] = t + 1
                beat()
            time.sleep(0.03)


def learn(addresses, beat, done, folder):
    """It saves its copy now and then, and a new life resumes from that."""
    resume = folder if (folder / "buffer.rec").exists() else None
    buffer = replaysvc.connect(addresses, PATIENCE).buffer("steps", resume=resume)
    for turn in itertools.takewhile(lambda _: done.value < 2, itertools.count()):
        info, data = buffer.sample(256, view=views.NStep(3, 1))
        assert (data.next_observation - data.observation == data.reward).all()
        buffer.update_priorities(info.key, np.random.uniform(0.1, 2, 256))
        if turn % 10 == 0:
            buffer.sync()
            beat()
        if turn % 200 == 100:
            buffer.save(folder)
        time.sleep(0.03)
    buffer.sync()
    assert not buffer.steps_missed
    buffer.save(folder)


def _run(function, addresses, heartbeats, slot, *arguments):
    logging.disable()
    function(addresses, lambda: heartbeats.__setitem__(slot, time.time()), *arguments)


class Clients:
    """Nothing that they share has a lock, which a killed process could leave held."""

    def __init__(self, addresses, folder):
        self.heartbeats = SPAWN.RawArray("d", ACTORS + LEARNERS)
        self._addresses, self._folder, self._lives = addresses, Path(folder), itertools.count()
        self._done, self._flushed = SPAWN.RawValue("i"), SPAWN.RawArray("q", MOST_LIVES)
        self._processes = [self._start(slot) for slot in range(ACTORS + LEARNERS)]

    def faults(self):
        return [self.kill_actor, self.kill_learner, self.freeze_learner]

    def kill_actor(self):
        self._replace(random.randrange(ACTORS))

    def kill_learner(self):
        self._replace(ACTORS + random.randrange(LEARNERS))

    def freeze_learner(self):
        """The actors must go on meanwhile."""
        os.kill(pid := self._processes[-1].pid, signal.SIGSTOP)
        time.sleep(random.uniform(1, 12))
        since = time.time()
        eventually(lambda: min(self.heartbeats[:ACTORS]) > since, "the actors to go on")
        os.kill(pid, signal.SIGCONT)

    def finish(self):
        """Prints a line for each learner, and returns whether all is well."""
        for phase, processes in enumerate([self._processes[:ACTORS], self._processes[ACTORS:]], 1):
            self._done.value = phase
            for process in processes:
                process.join(PATIENCE)
                assert process.exitcode == 0
        folders = [self._folder / str(slot) for slot in range(ACTORS, ACTORS + LEARNERS)]
        verdicts = [self.account(x.name, replaysvc.Buffer.load(x)) for x in folders]
        return all(verdicts)

    def account(self, name, buffer):
        (_, data), ticks = (
            next(buffer.scan(len(buffer), view=views.NStep(3, 1))),
            np.array(self._flushed),
        )
        owner, t = np.divmod(np.unique(data.action), NUMBERS)
        flushed, held = ENVS * ticks.sum(), np.sum(t < ticks[owner // ENVS])
        twice = len(data.action) - len(t)
        left = (
            LENGTHS[data.action // NUMBERS % ENVS]
            - data.action % NUMBERS % LENGTHS[data.action // NUMBERS % ENVS]
        )
        across = np.sum(
            (data.next_observation - data.observation != data.reward) | (data.reward > left)
        )
        print(
            f"learner {name}: {flushed:,} flushed by {np.count_nonzero(ticks)} actors, "
            f"{flushed - held} missing, {twice} twice, {across} transitions across a gap"
        )
        return held == flushed and not twice and not across

    def _replace(self, slot):
        assert self._processes[slot].is_alive()
        self._processes[slot].kill()
        self._processes[slot].join()
        self._processes[slot] = self._start(slot)

    def _start(self, slot):
        own = (
            (act, next(self._lives), self._flushed)
            if slot < ACTORS
            else (learn, self._folder / str(slot))
        )
        arguments = own[0], self._addresses, self.heartbeats, slot, self._done, *own[1:]
        process = SPAWN.Process(target=_run, args=arguments, daemon=True)
        process.start()
        return process
