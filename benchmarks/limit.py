"""What the server can do at most: requests built beforehand, and samples left undecoded."""

import itertools
import queue

import replaysvc
from benchmarks import workloads
from benchmarks.workloads import Stopwatch
from replaysvc.adders.adder import Adder
from replaysvc.adders.destination import ServerDestination
from replaysvc.adders.options import Options, WritePlan
from replaysvc.wire import writer
from replaysvc.wire.generated.reverb_pb2 import InsertResponse, SampleRequest
from replaysvc.wire.inflight import InFlight
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.stream import Stream

_STEPS = {("small", "transitions"): 200_000, ("small", "sequences"): 1_000_000}
_ATARI_STEPS = 20_000


def insert(address, work):
    steps, requests = _build_requests(address, work)
    responses = queue.SimpleQueue()
    stream = Stream(Connection(address), "InsertStream", responses.put, options=writer.OPTIONS)
    with Stopwatch() as watch:
        for request, _ in requests:
            stream.send(request)
        waiting = sum(count for _, count in requests)
        while waiting:
            waiting -= len(InsertResponse.FromString(responses.get()).keys)
        watch.count = steps
    stream.close()
    return watch.result


def _build_requests(address, work):
    requests, in_flight = [], InFlight()

    class Recorder(writer.Writer):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.in_flight = in_flight

        def send(self, block):
            in_flight.add(block)
            keys = [key for each in block.keys.values() for key in each]
            requests.extend((request, len(keys)) for request in in_flight.unsent_requests())
            in_flight.acknowledge(keys)

    plan = WritePlan(
        Shards(address), {work.table("ours"): None}, Options(), 0, writer_class=Recorder
    )
    with Adder(ServerDestination(plan)) as adder:
        wanted = _STEPS.get((work.data, work.kind), _ATARI_STEPS)
        steps = workloads.play([adder], work, lambda done: done < wanted)
    return steps, requests


def open_batches(address, work, batch_size, as_tensors):
    """One batch over and over, from memory: what is left is the framework's own cost."""
    with replaysvc.connect(address).batches(work.table("ours"), batch_size) as batches:
        batch = next(batches)
    if not as_tensors:
        return itertools.repeat(batch)
    import tensorflow as tf

    return iter(tf.data.Dataset.from_tensors(batch).repeat())


def drain(address, work, seconds):
    table, responses = work.table("ours"), queue.SimpleQueue()

    def served():
        return replaysvc.connect(address).tables()[table].samples

    # Only sizes are kept. The count is the server's, which runs ahead by a few responses at most.
    stream = Stream(
        Connection(address), "SampleStream", lambda data: responses.put(len(data or b""))
    )
    stream.send(SampleRequest(table=table, num_samples=10**9).SerializeToString())
    responses.get()
    with Stopwatch() as warm_up:
        while warm_up.elapsed < 0.3:
            responses.get()
    before = served()
    with Stopwatch() as watch:
        while watch.elapsed < seconds:
            responses.get()
        watch.count = served() - before
    stream.close()
    return watch.result
