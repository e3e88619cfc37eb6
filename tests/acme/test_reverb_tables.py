"""`reverb.Table` objects as a configuration."""

import sys

import pytest
import reverb
import tensorflow as tf
import tree
from acme.adders import reverb as acme_adders
from reverb import rate_limiters, selectors

import replaysvc
from replaysvc.server.reverb_tables import config_from_tables
from tests.acme import page, stock

pytestmark = pytest.mark.reverb

SIGNATURES = [
    None,
    acme_adders.NStepTransitionAdder.signature(stock.SPEC, stock.EXTRAS),
    acme_adders.EpisodeAdder.signature(stock.SPEC, stock.EXTRAS),
    tf.TensorSpec((), tf.string),
    {"shape": tf.TensorSpec((None, None), tf.bfloat16), "dtype": (tf.TensorSpec((0,), tf.bool),)},
]
SELECTORS = [
    selectors.Uniform,
    selectors.Fifo,
    selectors.Lifo,
    selectors.MaxHeap,
    selectors.MinHeap,
    lambda: selectors.Prioritized(0.6),
    lambda: selectors.Prioritized(0.0),
]
LIMITERS = [
    lambda: rate_limiters.MinSize(1),
    lambda: rate_limiters.MinSize(7),
    lambda: rate_limiters.SampleToInsertRatio(32, 10, 64),
    lambda: rate_limiters.SampleToInsertRatio(0.3, 7, 1.1),
    lambda: rate_limiters.SampleToInsertRatio(2, 5, (-3, 40)),
    lambda: rate_limiters.Queue(5),
    # What run_experiment makes of a ratio, so that inserts never block.
    lambda: rate_limiters.RateLimiter(32, 10, 256, sys.float_info.max),
]


def table(name="t", sampler=selectors.Uniform, limiter=LIMITERS[0], **options):
    return reverb.Table(name, sampler(), selectors.Fifo(), 50, limiter(), **options)


def every_kind():
    tables = [reverb.Table.queue("queue", 8), reverb.Table.queue("slot", 1)]
    tables.append(reverb.Table.stack("stack", 8))
    for i, limiter in enumerate(LIMITERS):
        sampler, remover, signature = SELECTORS[i], SELECTORS[i - 2], SIGNATURES[i % 5]
        tables.append(
            reverb.Table(f"t{i}", sampler(), remover(), 50, limiter(), i % 3, signature=signature)
        )
    return tables


def settings(info):
    limiter = info.rate_limiter_info
    return (
        (info.sampler_options, info.remover_options, info.max_size, info.max_times_sampled),
        (
            limiter.min_size_to_sample,
            limiter.samples_per_insert,
            limiter.min_diff,
            limiter.max_diff,
        ),
        None if info.signature is None else stock.types_of(info.signature),
    )


def test_the_served_tables_are_the_given_ones():
    tables = every_kind()
    with replaysvc.serve(tables) as server:
        served = reverb.Client(server.address).server_info()
    for given in tables:
        assert settings(served[given.name]) == settings(given.info), given.name
        tree.assert_same_structure(served[given.name].signature, given.info.signature)


def test_the_file_loads_as_the_same_configuration(tmp_path):
    config = config_from_tables(every_kind())
    path = tmp_path / "replay.yaml"
    path.write_text(replaysvc.dump_config(config))
    assert replaysvc.load_config(path) == config


def test_entries_are_short():
    tables = [reverb.Table.queue("q", 8), table("plain"), table("paced", limiter=LIMITERS[2])]
    shared = {"signature": "unchecked", "max_size": 50}
    limit = {"min_size": 10, "samples_per_insert": 32, "error_buffer": 64}
    assert config_from_tables(tables).to_document()["tables"] == {
        "q": {"signature": "unchecked", "max_size": 8, "queue": True},
        "plain": shared,
        "paced": {**shared, "rate_limit": limit},
    }


class Counting(reverb.server.TableExtensionBase):
    def build_internal_extensions(self, table_name):
        return []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [table(extensions=[Counting()])], r"tables\.t\.extensions: Counting cannot"),
        (lambda: [table(), table()], r"tables\.t: two tables have this name"),
        (lambda: [table(), "t"], r"tables\[1\]: expected a reverb.Table, not a str"),
        (lambda: table(), "expected a list of reverb.Table objects, not a Table"),
        (lambda: [], "must hold 1 to"),
        (lambda: [table("__replaysvc_x")], "reserved"),
        (lambda: [table(signature={"x": tf.TensorSpec(None)})], r"\['x'\] has an unknown rank"),
        (lambda: [table(signature=[tf.TensorSpec((), tf.qint8)])], r"\[0\] is qint8"),
        (lambda: [table(limiter=lambda: rate_limiters.MinSize(51))], r"t\.rate_limit\.min_size"),
    ],
)
def test_what_cannot_carry_over_is_refused_by_name(make, message):
    with pytest.raises(replaysvc.SpecError, match=message):
        config_from_tables(make())


def test_a_table_with_items_is_refused():
    used = table()
    with stock.stock_server(used) as address:
        reverb.Client(address).insert(1, {"t": 1.0})
        with pytest.raises(replaysvc.SpecError, match=r"tables\.t: holds 1 item"):
            config_from_tables([used])


def test_the_first_examples_of_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = page.run(page.IMPORTS, page.CONVERTER)
    assert names["sample"].data.action.numpy().tolist() == [2] * 4
    assert replaysvc.load_config("replay.yaml") == config_from_tables(names["tables"])
