"""Real servers for tests: one to use, and one to stop, kill, freeze and send bare requests to."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import cramjam
import numpy as np
import yaml

import replaysvc
from replaysvc.wire.codec import schema
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.connection import Connection

PATIENCE = 60
COMMAND = [sys.executable, "-m", "replaysvc"]
NUMBER = {"shape": [], "dtype": "int64"}


def numbers(max_size=1000, **settings):
    """A table whose items are one integer each."""
    return {"signature": NUMBER, "max_size": max_size, **settings}


running_server = replaysvc.serve


def eventually(condition, what="the condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


class ServerProcess:
    """Keeps its port and its data directory from one start to the next."""

    def __init__(self, folder):
        self.file, self.data = folder / "replay.yaml", folder / "data"
        self.port = 0
        self.command = COMMAND
        self.process = None

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def engine_pid(self):
        return self.events("serving")[-1]["engine_pid"]

    def launch(self, tables=None, *flags, keep=True, prefix=(), **options):
        if tables:
            self.file.write_text(yaml.safe_dump({"tables": tables}, sort_keys=False))
        flags = ["--port", self.port, "--admin-port", 0, "--log-format", "json", *flags]
        flags += ["--data-dir", self.data] if keep else []
        self.log = []
        self.process = subprocess.Popen(
            [*prefix, *self.command, "serve", self.file, *map(str, flags)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            **options,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def start(self, tables=None, *flags, **options):
        self.launch(tables, *flags, **options)
        serving = self.wait_for_event("serving")
        self.port, self.admin_port = serving["port"], serving["admin_port"]
        return self

    def refusal(self, tables=None, *flags, **options):
        """The exit status and the error of a start that must fail."""
        self.launch(tables, *flags, **options)
        code = self.wait()
        assert not self.events("serving")
        return code, self.events("failed")[0]["error"]

    def wait(self):
        code = self.process.wait(PATIENCE)
        self._reader.join()
        return code

    def stop(self):
        self.process.terminate()
        assert self.wait() == 0, self.log

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.wait()
        for event in self.events("serving"):
            eventually(lambda event=event: not is_running(event["engine_pid"]))

    def crash_engine(self):
        """Returns once the next engine serves."""
        starts = len(self.events("serving"))
        os.kill(self.engine_pid, signal.SIGKILL)
        self.wait_for_event("serving", starts + 1)

    def events(self, name):
        return [entry for entry in self.log if entry["event"] == name]

    def wait_for_event(self, name, count=1):
        eventually(lambda: len(self.events(name)) >= count or not self._reader.is_alive(), name)
        assert len(self.events(name)) >= count, self.log
        return self.events(name)[count - 1]

    def generations(self):
        return sorted(path.name for path in self.data.glob("generation-*"))

    def get(self, path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"http://127.0.0.1:{self.admin_port}{path}", None, headers)
        try:
            response = opener.open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        for family in text_string_to_metric_families(self.get("/metrics")[1]):
            for sample in family.samples:
                if sample.name == f"replaysvc_{name}" and sample.labels == labels:
                    return sample.value
        return None

    def view(self):
        with contextlib.closing(Connection(self.address)) as connection:
            return connection.fetch_info(PATIENCE)

    def call(self, method, request=None):
        with contextlib.closing(Channel(self.address)) as channel:
            return channel.call(method, request.SerializeToString() if request else b"", PATIENCE)

    def insert(self, table, values, priority=1.0, timeout=PATIENCE, padding=0):
        """One item for each value, which is also its key. Returns when all are acknowledged."""
        request = insert_request(table, values, priority, padding)
        self._exchange("InsertStream", request, timeout, len(request.items), _keys_in)

    def insert_copy(self, table, priority):
        """Inserts one of the table's items again, under a new key."""
        request = reverb_pb2.SampleRequest(table=table, num_samples=1)
        (entry,) = self._exchange("SampleStream", request, PATIENCE, 1, _entries_in)
        item = entry.info.item
        item.key, item.priority = item.key ^ 1 << 40, priority
        request = reverb_pb2.InsertRequest(chunks=entry.data, items=[item])
        self._exchange("InsertStream", request, PATIENCE, 1, _keys_in)

    def sample(self, table, count):
        """The `Info` of each sample. Each item's data is checked against its key."""
        request = reverb_pb2.SampleRequest(table=table, num_samples=count)
        return self._exchange("SampleStream", request, PATIENCE, count, _samples_in)

    def sample_keys(self, table, count):
        return [info.item.key for info in self.sample(table, count)]

    def update(self, table, priorities):
        request = reverb_pb2.MutateRequest(table=table)
        for key, priority in priorities.items():
            request.updates.add(key=key, priority=priority)
        self.call("MutatePriorities", request)

    def request(self, request):
        with contextlib.closing(Channel(self.address)) as channel:
            messages.post(channel, messages.REQUEST_TABLE, request.SerializeToString(), PATIENCE)

    def checkpoint(self):
        """The supervisor's reply."""
        own = time.monotonic_ns()
        self.request(Request(id=own, checkpoint={}))
        return eventually(lambda: [r for r in self.view().status.replies if r.id == own])[0]

    def _exchange(self, method, request, timeout, count, parse):
        requests, results = queue.SimpleQueue(), []
        requests.put(request.SerializeToString())
        with contextlib.closing(Channel(self.address)) as channel:
            try:
                responses = channel.stream(method, iter(requests.get, None), timeout)
                while len(results) < count:
                    results += parse(next(responses))
            finally:
                requests.put(None)
        return results

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                try:
                    self.log.append(json.loads(line))
                except ValueError:
                    self.log.append({"event": "not_json", "message": line})


def insert_request(table, values, priority=1.0, padding=0):
    """`padding` adds that many random bytes to each item's chunk, to make a save take time."""
    request = reverb_pb2.InsertRequest()
    for value in values:
        chunk = request.chunks.add(chunk_key=int.from_bytes(os.urandom(8), "little"))
        for array in [
            np.array([value], "int64"),
            np.frombuffer(os.urandom(padding), "uint8")[None],
        ]:
            chunk.data.tensors.add(
                dtype=schema.dtype_code(array.dtype),
                tensor_shape=schema.encode_shape(array.shape).SerializeToString(),
                tensor_content=bytes(cramjam.snappy.compress_raw(array.tobytes())),
            )
        own = priority(value) if callable(priority) else priority
        item = request.items.add(key=value, table=table, priority=own)
        column = item.flat_trajectory.columns.add(squeeze=True)
        column.chunk_slices.add(chunk_key=chunk.chunk_key, length=1)
    return request


def _keys_in(response):
    return reverb_pb2.InsertResponse.FromString(response).keys


def _entries_in(response):
    return reverb_pb2.SampleResponse.FromString(response).entries


def _samples_in(response):
    for entry in _entries_in(response):
        content = cramjam.snappy.decompress_raw(entry.data[0].data.tensors[0].tensor_content)
        assert int.from_bytes(content, "little") == entry.info.item.key
        yield entry.info
