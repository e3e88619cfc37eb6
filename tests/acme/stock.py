"""Stock Reverb servers, episodes to feed adders with, and ways to compare what they stored."""

import collections
import contextlib
import tempfile

import dm_env
import numpy as np
import reverb
import tree
from acme.specs import EnvironmentSpec
from dm_env.specs import Array

State = collections.namedtuple("State", ["hidden", "cell"])  # not in alphabetical order
SCALAR = Array((), np.float32)
SPEC = EnvironmentSpec(
    observations={"pixels": Array((32, 32, 2), np.uint8), "speed": Array((3,), np.float32)},
    actions=Array((), np.int32),
    rewards=SCALAR,
    discounts=SCALAR,
)
EXTRAS = {"core_state": State(Array((2,), np.float32), Array((2,), np.float32)), "logit": SCALAR}


@contextlib.contextmanager
def stock_server(*tables, folder=None):
    """Gives the address of a `reverb.Server` in this process. It starts in milliseconds."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpointer = reverb.checkpointers.DefaultCheckpointer(str(folder or scratch))
        server = reverb.Server(tables, checkpointer=checkpointer)
        try:
            yield f"localhost:{server.port}"
        finally:
            server.stop()


def queue(name, signature=None):
    return reverb.Table.queue(name, 10_000, signature=signature)


def prioritized(name, signature=None):
    selectors = reverb.selectors
    limiter = reverb.rate_limiters.MinSize(1)
    return reverb.Table(
        name, selectors.Prioritized(1.0), selectors.Fifo(), 10_000, limiter, signature=signature
    )


def episodes(lengths, spec=SPEC, extras=(), seed=0):
    """For each length, the first timestep and the arguments of each `add`.

    The numbers are small and the discounts are powers of two, so that returns are exact.
    """
    random = np.random.default_rng(seed)

    def draw(specs, choices=range(9)):
        return tree.map_structure(lambda s: random.choice(choices, s.shape).astype(s.dtype), specs)

    def step(is_last):
        timestep = dm_env.TimeStep(
            dm_env.StepType.LAST if is_last else dm_env.StepType.MID,
            draw(spec.rewards),
            draw(spec.discounts, [0, 1] if is_last else [0.5, 1]),
            draw(spec.observations),
        )
        return draw(spec.actions), timestep, draw(extras)

    return [
        (dm_env.restart(draw(spec.observations)), [step(t == length - 1) for t in range(length)])
        for length in lengths
    ]


def play(adder, played):
    """Feeds an adder of ours or of Acme's, and returns once the server holds its items."""
    for first, steps in played:
        adder.add_first(first)
        for step in steps:
            adder.add(*step)
    if hasattr(adder, "close"):
        adder.close()
    else:
        adder._writer.flush()


def drain(address, table):
    """A queue's items as Reverb's own client reads them: a priority and flat columns for each."""
    client = reverb.Client(address)
    size = client.server_info()[table].current_size
    samples = client.sample(table, size, emit_timesteps=False) if size else ()
    return [(sample.info.priority, list(sample.data)) for sample in samples]


def assert_same(ours, theirs):
    """The same nest, shapes, dtypes and values."""
    tree.assert_same_structure(ours, theirs)
    for (path, mine), other in zip(tree.flatten_with_path(ours), tree.flatten(theirs), strict=True):
        mine, other = np.asarray(mine), np.asarray(other)
        np.testing.assert_array_equal(mine, other, err_msg=f"at {path}", strict=True)


def types_of(signature):
    """Each spec's path, shape and dtype. Its name is left out: Acme numbers some of them."""
    return [(path, s.shape.as_list(), s.dtype) for path, s in tree.flatten_with_path(signature)]


def unbatched(batch):
    size = len(tree.flatten(batch)[0])
    return [tree.map_structure(lambda column, i=i: column[i], batch) for i in range(size)]
