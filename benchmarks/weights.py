"""Weights through the server, beside the same bytes through a plain socket."""

import concurrent.futures
import socket
import statistics
import threading
import time

import numpy as np

import replaysvc
from benchmarks.harness import CONTEXT, heading, row, times

CONFIG = {"weights": ["policy"], "tables": {"unused": {"signature": "unchecked", "max_size": 1}}}
READERS, LAYERS = 8, 100
_clients = {}


def _fetch_weights(address, size, start_at):
    policy = _clients.setdefault(address, replaysvc.connect(address)).weights("policy")
    time.sleep(max(0, start_at - time.time()))
    assert sum(array.nbytes for array in policy.latest()[1]) == size
    return time.time() - start_at


def _fetch_bytes(port, size, start_at):
    time.sleep(max(0, start_at - time.time()))
    with socket.create_connection(("127.0.0.1", port)) as link:
        assert link.recv_into(np.empty(size, np.uint8), size, socket.MSG_WAITALL) == size
    return time.time() - start_at


def _send_bytes(listener, content):
    def send(link):
        with link:
            link.sendall(content)

    for _ in range(READERS):
        threading.Thread(target=send, args=(listener.accept()[0],)).start()


def _seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def weights(bench):
    heading(
        f"Weights to {READERS} readers, until the last has them",
        *("MB", "publish, s", "ours, MB/s", "plain socket, MB/s", "ratio", "nothing new, ms"),
    )
    with (
        replaysvc.serve(CONFIG) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ProcessPoolExecutor(READERS, CONTEXT) as pool,
    ):
        policy = replaysvc.connect(server.address).weights("policy")

        def rate(fetch, where, size, delay=0.3):
            arguments = [(where, size, time.time() + delay)] * READERS
            return READERS * size / 1e6 / max(pool.map(fetch, *zip(*arguments, strict=True)))

        for size in (10_000_000, 100_000_000):
            content = np.random.default_rng(0).random(size // 4, np.float32)
            layers = np.split(content, LAYERS)
            publish = statistics.median(_seconds(lambda x=layers: policy.publish(x)) for _ in "123")
            rate(_fetch_weights, server.address, size, delay=5)  # starts the processes
            ours, plain = [], []
            for _ in range(bench.rounds):
                ours.append(rate(_fetch_weights, server.address, size))
                threading.Thread(target=_send_bytes, args=(listener, content)).start()
                plain.append(rate(_fetch_bytes, listener.getsockname()[1], size))
            asking = statistics.median(_seconds(lambda: policy.latest(10**6)) for _ in range(500))
            ours, plain = statistics.median(ours), statistics.median(plain)
            row(size / 1e6, publish, ours, plain, times(ours, plain), asking * 1e3)
