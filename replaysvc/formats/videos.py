"""The frames of an MP4 file at given times. Importing this file imports PyAV."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import av

from replaysvc.errors import SpecError

_SEEK_MARGINS = (0, 1, 30)  # seconds


class Video:
    """Decodes forward from the first time that is asked for."""

    def __init__(self, path: Path, start: float, end: float, fps: float) -> None:
        """An episode takes up the seconds from `start` to `end`, of a file that may hold others."""
        self._path, self._start, self._end = path, start, end
        # Room for rounded times, but never for the neighbouring frame.
        self._tolerance = 0.25 / fps
        self._frames: Generator[Any, None, None] | None = None
        self._frame: Any = None

    def frame_at(self, seconds: float) -> Any:
        """PyAV's frame, at a time that counts from the episode's start."""
        time = self._start + seconds
        self._frames = self._frames or self._decode(time)
        while self._frame is None or self._frame.time < time - self._tolerance:
            self._frame = next(self._frames, None)
            if self._frame is None:
                break
        is_own = self._start - self._tolerance < time < self._end - self._tolerance
        if not (is_own and self._frame and self._frame.time < time + self._tolerance):
            raise SpecError(f"{self._path} has no frame at {seconds:.4f} s of this episode")
        return self._frame

    def close(self) -> None:
        if self._frames:
            self._frames.close()

    def _decode(self, time: float) -> Generator[Any, None, None]:
        try:
            # With the format left open, a playlist under this name could fetch any address.
            with self._path.open("rb") as file, av.open(file, "r", format="mp4") as container:
                stream = container.streams.video[0]
                stream.codec_context.thread_type = "AUTO"
                # A seek may land late, where frames are stored after a key frame that they precede.
                for margin in _SEEK_MARGINS:
                    container.seek(round(max(0, time - margin) / stream.time_base), stream=stream)
                    frames = container.decode(stream)
                    if (first := next(frames, None)) and first.time < time + self._tolerance:
                        yield first
                        yield from frames
                        return
        except av.FFmpegError as error:
            raise SpecError(f"{self._path} cannot be decoded: {error.strerror}") from None
