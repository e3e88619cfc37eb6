"""The adder behind `Buffer.add`: when it starts, and how it goes on after a load."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.base import shut_down_safely
from replaysvc.buffer.store import Store
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.arrays import as_array
from replaysvc.specs.spaces import autoreset_mode_of
from replaysvc.steps import calls
from replaysvc.steps.calls import AutoresetMode
from replaysvc.steps.encoding import decode_column, encode_column
from replaysvc.steps.packing import packed_array
from replaysvc.steps.writer import Written


class DefaultAdder:
    """Takes whole transitions, where `Adder` takes time steps. For one thread at a time."""

    def __init__(self, num_envs: int | None, autoreset_mode: AutoresetMode) -> None:
        self._batch: tuple[int, ...] = () if num_envs is None else calls.read_batch(num_envs)
        self._mode = calls.read_mode(autoreset_mode)
        self._recording: Any = None
        # True from a load until the first `add`, which may bring another number of environments.
        self._is_resumed = False
        # The recording, once `Buffer.add` can commit to it directly and skip this class's `add`.
        self.running: Any = None

    @classmethod
    def like(
        cls, environment: Any, num_envs: int | None, mode: AutoresetMode | None
    ) -> DefaultAdder:
        """An adder whose missing settings come from a Gymnasium vector `environment`, if any."""
        if hasattr(environment, "single_observation_space"):
            num_envs = environment.num_envs if num_envs is None else num_envs
            mode = mode or autoreset_mode_of(environment)
        return cls(num_envs, mode or "next_step")

    def reset(self) -> None:
        if self._recording:
            self._recording.abandon(True)

    def flush(self, timeout: float | None) -> None:
        if self._recording:
            self._recording.flush(timeout)

    def shut_down(self, timeout: float) -> None:
        if self._recording:
            shut_down_safely(self._recording, timeout)

    def close(self, timeout: float | None) -> None:
        if self._recording:
            self._recording.close(timeout)
            self._recording = self.running = None

    def require_episodes(self, store: Store) -> None:
        """Raises if the steps that `add` was given seldom followed one another."""
        writer = self._recording and self._recording.writer
        if not writer or 2 * writer.cuts <= (steps := writer.ticks[-1].steps):
            return
        with store.lock:
            ring = store.settle()
            if ring and 2 * len(ring.episodes) > len(ring):
                raise ReplayError(
                    "a view of several steps needs episodes, but most have one step: in "
                    f"{writer.cuts:,} of {steps:,}, `observation` was not the last "
                    "`next_observation`. If agents or environments take turns, give each its own "
                    "buffer.adder(), or its own row under num_envs"
                )

    def with_settings(self, num_envs: int | None, mode: AutoresetMode | None) -> DefaultAdder:
        saved = self.document()
        other = DefaultAdder(num_envs or saved["num_envs"], mode or saved["autoreset_mode"])
        if other.document() == saved:
            return self
        self.close(None)
        return other

    def document(self) -> dict[str, Any]:
        return {"num_envs": self._batch[0] if self._batch else None, "autoreset_mode": self._mode}

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The writer's state, for a save. All its ticks must be in the ring already."""
        if not self._recording:
            return {}
        writer = self._recording.writer
        observation = writer.ticks[-1].observation
        columns = [] if observation is None else writer.packer.arrays(observation)
        seen = [np.frombuffer(encode_column(column), np.uint8) for column in columns]
        return {
            **{f"seen_{i}": each for i, each in enumerate(seen)},
            "newest": writer.written.newest,
            "is_open": writer.written.is_open,
            "phase": np.asarray(writer.phase, np.int8),
            "counts": np.array([writer.ticks[-1].steps, writer.cuts]),
        }

    def resume(self, destination: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
        """After a load, continues the episodes of `Buffer.add` and ends those of other adders."""
        self._is_resumed = True
        if (ring := destination.store.ring) is None:
            return
        newest = arrays.get("newest", np.zeros(0, np.int64))
        ring.end_episodes(newest[:0], np.setdiff1d(ring.open_episodes(), newest))
        if not len(newest):
            return
        self._recording = destination.start(ring.layout.row, self._batch, self._mode)
        writer, (steps, cuts) = self._recording.writer, arrays["counts"].tolist()
        observation = [
            packed_array(decode_column([arrays[name].data], [len(newest)], leaf, "observation"))
            for i, leaf in enumerate(writer.packer.observation_leaves)
            if (name := f"seen_{i}") in arrays
        ]
        # The environments may be new, so their next call need not be an autoreset.
        phase = np.where(arrays["phase"] == calls.RESETTING, calls.MAY_RESET, arrays["phase"])
        writer.ticks[0] = writer.ticks[0]._replace(
            observation=observation or None,
            phase=phase.astype(np.int8) if self._batch else int(phase),
            steps=steps,
        )
        writer.written, writer.cuts = Written(newest, arrays["is_open"]), cuts

    def add(self, destination: Any, step: tuple[Any, ...]) -> None:
        """Takes the arguments of `Buffer.add`."""
        observation, action, reward, _, terminated, _, _, extras, _ = step
        recording, batch = self._recording, self._batch
        if recording is None or self._is_resumed:
            given = as_array(terminated, "terminated").shape
            if self._is_resumed and len(given) < 2 and given != batch:
                recording, batch = None, calls.read_batch(given[0]) if given else ()
            elif len(given) == 1 and not batch:
                raise SpecError(
                    f"terminated has shape {given}: give the buffer num_envs={given[0]}"
                )
        if recording is None:
            row = destination.declared_row() or destination.row_type(
                destination.observation_type(observation, batch),
                Row(observation, action, reward, None, extras),
                batch,
            )
            recording = destination.start(row, batch, self._mode)
        is_stamped = bool(destination.origin and destination.origin.weights)
        if is_stamped:
            step = *step[:7], destination.origin.stamp(extras, batch), step[8]
        recording.commit(recording.writer.transition(*step))
        if recording is not self._recording:
            self.close(None)
        self._recording, self._batch, self._is_resumed = recording, batch, False
        self.running = None if is_stamped else recording
