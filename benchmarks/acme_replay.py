"""Acme's adders and dataset as a contender, with default settings."""

from benchmarks.workloads import DISCOUNT, KINDS, LENGTH, PERIOD
from tests.acme_setup import acme_client

# isort: split
from acme import datasets
from acme.adders import reverb as adders


def make_adder(address, work):
    client, tables = acme_client(address), {work.table("acme"): None}
    if work.kind != "sequences":
        steps = KINDS[work.kind]["n_step"]["steps"]
        return adders.NStepTransitionAdder(client, steps, DISCOUNT, priority_fns=tables)
    return adders.SequenceAdder(client, LENGTH, PERIOD, priority_fns=tables)


def flush(adder):
    adder._writer.flush()


def open_batches(address, work, batch_size, as_tensors):
    dataset = datasets.make_reverb_dataset(address, batch_size, table=work.table("acme"))
    return iter(dataset) if as_tensors else dataset.as_numpy_iterator()
