"""Cameras: the bytes that JPEG saves, and action chunks beside decoding alone.

Run it as `python -m benchmarks.cameras`. The frames are views of a photograph that matplotlib
ships, moving a little at each step, with the noise of a sensor.
"""

import argparse
import concurrent.futures
import itertools
import os
import statistics
import tempfile
import time

import dm_env
import numpy as np
import simplejpeg
from matplotlib import cbook
from PIL import Image

import replaysvc
from benchmarks.harness import heading, row, times
from replaysvc import views
from replaysvc.config.documents import JPEG_QUALITY

CHUNK, BATCH, EPISODE = 16, 32, 64
ACTION_CHUNKS = views.Window(CHUNK, first_row_only=["observation"])
_NOISE = 2.0  # its deviation, in levels of 255
_THREADS = min(4, os.cpu_count())  # as many as a reader decodes on


def frames(count, height, width):
    """Resampled, since the photograph is a JPEG, whose own grid of blocks would flatter ours."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg")).convert("RGB")
    random, across = np.random.default_rng(0), 0.93 * photo.width
    down = across * height / width
    found = []
    for share in np.linspace(0, 1, count):
        left, top = share * (photo.width - across), share * (photo.height - down)
        view = photo.resize((width, height), box=(left, top, left + across, top + down))
        noisy = np.asarray(view) + random.normal(0, _NOISE, (height, width, 3))
        found.append(np.clip(noisy.round(), 0, 255).astype(np.uint8))
    return found


def table(shape, codec, cameras=1):
    camera = {"shape": list(shape), "dtype": "uint8", "codec": codec}
    environment = {"observation": [camera] * cameras, "action": {"shape": [7], "dtype": "float32"}}
    return {"steps": {}, "max_size": 10_000, "environment": environment}


def record(replay, name, images, steps, cameras=1):
    """Returns the steps a second."""
    observations = zip(*[itertools.cycle(images)] * cameras, strict=True)
    action, started = np.ones(7, np.float32), time.perf_counter()
    with replay.adder(name) as adder:
        for _ in range(0, steps, EPISODE):
            adder.add_first(dm_env.restart(next(observations)))
            for t in range(1, EPISODE + 1):
                make = dm_env.termination if t == EPISODE else dm_env.transition
                adder.add(action, make(0.0, next(observations)))
    return adder.stats().steps / (time.perf_counter() - started)


def stored_bytes():
    columns = "cameras", "codec", "bytes a step", "less than Snappy", "mean error, of 255"
    heading("Cameras: what the server stores", *columns)
    codecs = {"Snappy": None, "jpeg": "jpeg", "jpeg 75": {"jpeg": 75}, "jpeg 95": {"jpeg": 95}}
    for cameras, size in ((2, (224, 224)), (1, (480, 640))):
        images = frames(EPISODE + 1, *size)
        tables = {name: table(images[0].shape, codec, cameras) for name, codec in codecs.items()}
        with (
            tempfile.TemporaryDirectory() as folder,
            replaysvc.serve({"tables": tables}, data_dir=folder) as server,
            replaysvc.connect(server.address) as replay,
        ):
            for name in tables:
                record(replay, name, images, EPISODE, cameras)
            with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
                sizes = {name: saved.contents(name).stored_bytes / EPISODE for name in tables}
                firsts = {x: next(saved.batches(x, BATCH)).data.observation[0] for x in tables}
        for name, each in sizes.items():
            error = np.abs(firsts[name].astype(int) - firsts["Snappy"]).mean()
            row(
                f"{cameras} of {size[0]}x{size[1]}", name, each, times(sizes["Snappy"], each), error
            )


def rate(make_batch, seconds):
    """Frames a second, and this process's CPU milliseconds for each."""
    for _ in range(4):  # more than a reader holds ready
        make_batch()
    started, cpu, count = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() < started + seconds:
        make_batch()
        count += BATCH
    return count / (time.perf_counter() - started), 1e3 * (time.process_time() - cpu) / count


def action_chunks(rounds, seconds, steps):
    images = frames(50, 480, 640)
    files = [simplejpeg.encode_jpeg(image, JPEG_QUALITY, "RGB", "420") for image in images]
    batch = np.empty((BATCH, *images[0].shape), np.uint8)

    def decode(first):
        for i in range(first, BATCH, _THREADS):
            simplejpeg.decode_jpeg(files[i], buffer=batch[i])

    def read(name):
        with replay.batches(name, BATCH, view=ACTION_CHUNKS) as batches:
            return rate(lambda: next(batches), seconds)

    tables = {"jpeg": table(images[0].shape, "jpeg")}
    with (
        replaysvc.serve({"tables": tables}) as server,
        replaysvc.connect(server.address) as replay,
        concurrent.futures.ThreadPoolExecutor(_THREADS) as pool,
    ):
        added = record(replay, "jpeg", images, steps)
        runs = [
            (*read("jpeg"), *rate(lambda: list(pool.map(decode, range(_THREADS))), seconds))
            for _ in range(rounds)
        ]
    ours, our_cpu, alone, its_cpu = map(statistics.median, zip(*runs, strict=True))
    title = f"Cameras: action chunks of {CHUNK} with one 480x640 observation, batches of {BATCH}"
    heading(title, "work", "a second", "client CPU, ms each", "against decoding alone")
    row("sampling", ours, our_cpu, times(ours, alone))
    row(f"decoding alone, on {_THREADS} threads", alone, its_cpu, "")
    row("adding, by one actor", added, "", "")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.cameras", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="for each median")
    parser.add_argument("--seconds", type=float, default=5.0, help="of each measurement")
    parser.add_argument("--steps", type=int, default=2000, help="in the table that is sampled")
    arguments = parser.parse_args()
    stored_bytes()
    action_chunks(arguments.rounds, arguments.seconds, arguments.steps)


if __name__ == "__main__":
    main()
