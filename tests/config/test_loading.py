import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc import SpecError
from replaysvc.config.loading import dump, load
from replaysvc.config.sampling import Limiter, Prioritized
from replaysvc.specs import nests
from tests.config.samples import edited, nest_documents

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.yaml"
TEXT = """\
environment:
  observation: {shape: [17], dtype: float32}
  action: {shape: [17], dtype: float32, minimum: -1, maximum: 1}
tables:
  steps:
    n_step: {steps: 5, discount: 0.99}
    max_size: 1000000
    sampler: max_heap
    rate_limit: {min_size: 1000, samples_per_insert: 32}
  windows:
    sequence: {length: 80, period: 40, end_of_episode: zero_pad, mask: true}
    max_size: 10
"""


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("loading") / "replay.yaml"

    def load_text(text):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load(path)

    return load_text


def replaced(old, new):
    assert old in TEXT
    return TEXT.replace(old, new, 1)


def test_a_version_1_file_keeps_its_meaning():
    tables = load(VERSION_1).tables
    described = {
        name: {label: str(leaf) for label, leaf in nests.labelled_leaves(table.item_spec)}
        for name, table in tables.items()
    }
    assert described["transitions"]["next_observation['joints'][0]"] == "bfloat16[3]"
    assert described["transitions"]["reward"] == "float64[]"
    assert described["sequences"]["observation['pixels']"] == "uint8[?, 84, 84, 4]"
    assert described["sequences"]["extras['core_state'].hidden"] == "float32[64]"
    assert described["sequences"]["extras['mask']"] == "bool[?]"
    assert described["rollouts"]["action"] == "int32[?]"
    assert described["notes"] == {"['text']": "string[?]"}
    assert tables["sequences"].extras["core_state"]._fields == ("hidden", "cell")
    assert tables["transitions"].environment.observation["pixels"].frame_stack_axis == 2
    assert tables["transitions"].environment.action.minimum == (-1, 0)
    assert tables["transitions"].sampler == Prioritized(prioritized=0.6)
    assert tables["transitions"].limiter == Limiter(1000, 32, 31_900, 32_100)
    assert tables["rollouts"].limiter == Limiter(1, 1, 0, 64)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("1000000", typed) for typed in ("1e6", "1.0E+6", "1_000_000", "1,000,000", "'1000000'")),
        ("max_size: 10\n", "max_size: 010\n"),
        ("    max_size: 10\n", "\N{NO-BREAK SPACE}   max_size:\t10\n"),
        ("max_heap", "max\N{FULLWIDTH LOW LINE}heap"),
        ("0.99", ".99"),
        ("0.99", "99e-2"),
        ("zero_pad", "Zero-Pad"),
        ("max_heap", "Max Heap"),
        ("mask: true", "mask: Yes"),
        ("shape: [17]", "shape: 17"),
        ("float32", "np.Float32"),
        ("float32}", "float32, minimum: -.inf, maximum: inf}"),
        ("minimum: -1", "minimum: [-1.0]"),
        ("tables:", "extras:\n  # none yet\ntables:"),
        ("environment:", "---\nversion: 1\nenvironment:"),
        ("environment:", "x-unused: &unused {a: 1}\nenvironment:"),
        (
            "observation: {shape: [17], dtype: float32}\n  action: {shape: [17], dtype: float32,",
            "observation: &box {shape: [17], dtype: float32}\n  action: {<<: *box,",
        ),
    ],
)
def test_spellings_load_the_same(load_text, old, new):
    assert load_text(replaced(old, new)) == load_text(TEXT)


@pytest.mark.parametrize("key", ["'my{}windows'", '"my{}windows"', "my{}windows"])
@pytest.mark.parametrize(("space", "name"), [("\t", "tab"), ("\xa0", "no-break space")])
def test_an_odd_space_in_a_name_is_a_space_with_a_warning(load_text, caplog, key, space, name):
    """Checkpoints hold such tables under the name with a space, so the file must keep loading."""
    assert "my windows" in load_text(replaced("windows", key.format(space))).tables
    [warning] = caplog.messages
    assert f"replay.yaml:10: a {name} is read as a space, which gives 'my windows'" in warning


def test_odd_spaces_outside_names_get_no_warning(load_text, caplog):
    text = replaced("1000000", "1\xa0000\xa0000\t# a\tb").replace("windows:", "'windows':\t")
    assert load_text(text) == load_text(TEXT)
    assert caplog.messages == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n", "\t\n", "\t# why\n"])
def test_encodings_and_line_ends_load_the_same(load_text, encoding, line_end):
    assert load_text(TEXT.replace("\n", line_end).encode(encoding)) == load_text(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("max_size: 10\n", "max_sise: 10\n", 12, "max_sise: unknown key: did you mean 'max_size'"),
        ("max_size: 10\n", "max_size: 2147483648\n", 12, "must be at most 2,147,483,647"),
        ("min_size: 1000", "min_size: 2147483648", 9, "must be at most 2,147,483,647"),
        ("tables:", "table:", 4, "did you mean 'tables'"),
        ("shape: [17], dtype", "shap: [17], dtype", 2, "did you mean 'shape'"),
        ("sampler: max_heap", "max_size: 5", 8, "'max_size' is already given on line 7"),
        ("  windows:", "  steps:", 10, "'steps' is already given on line 5"),
        ("    max_size: 10\n", "", 10, "needs the key 'max_size'"),
        ("max_heap", "prioritized", 8, "write {prioritized: 0.6}"),
        ("max_heap", "{prioritised: 0.6}", 8, "did you mean 'prioritized'"),
        ("max_heap", "{prioritized: -1}", 8, "0 or more"),
        ("zero_pad", "zeropad", 11, "did you mean 'zero_pad'"),
        ("float32", "float", 2, "float32 or float64"),
        (", dtype: float32}", "}", 2, "needs a dtype"),
        ("[17]", "[-1]", 2, "at least 0"),
        ("[17]", "[null]", 2, "give every size"),
        ("[17]", "84x84", 2, "square brackets"),
        ("[17]", "[1e5, 1e5]", 2, "limit of 1 GiB"),
        ("[17]", str([1] * 17), 2, "more than 16 dimensions"),
        ("length: 80", "length: 1e8", 11, "limit of 1 GiB"),
        ("minimum: -1", "minimum: 2", 3, "above the maximum"),
        ("minimum: -1", "minimum: [0, 1]", 3, "broadcast to [17]"),
        ("minimum: -1", "minimum: .nan", 3, "must be a number"),
        ("float32, minimum", "uint8, minimum", 3, "-1 is outside the range of uint8"),
        ("maximum: 1", "frame_stack_axis: 0", 3, "only an observation"),
        ("float32}", "float32, frame_stack_axis: 1}", 2, "not an axis of [17]"),
        ("mask: true", "mask: 1", 11, "true or false"),
        ("steps: 5", "steps: true", 6, "must be a number"),
        ("steps: 5", "steps: 2.5", 6, "whole number"),
        ("period: 40", "period: 0", 11, "at least 1"),
        ("1000000", "1e19", 7, "at most 2,147,483,647"),
        ("1000000", "1:30", 7, "must be a number"),
        ("0.99", "99", 6, "from 0 to 1"),
        ("{steps: 5, discount: 0.99}", "5", 6, "such as {steps: 5, discount: 0.99}"),
        ("min_size: 1000", "min_size: 1,000", 9, "write numbers like 1_000"),
        ("1000000", "999", 9, "no sample could ever be drawn: lower it to max_size (999)"),
        ("insert: 32", "insert: 32, error_buffer: 31", 9, "use at least 32"),
        ("insert: 32", "insert: 32, error_buffer: [1e5, 2e5]", 9, "first bound to 32000"),
        ("samples_per_insert", "error_buffer", 9, "add samples_per_insert"),
        ("max_size: 10\n", "max_size: 10\n    queue: true\n    sampler: uniform\n", 14, "a queue"),
        ("sampler: max_heap", "episode: {max_length: 5}", 8, "has n_step already"),
        ("mask: true", "first_row_only: state", 11, "'state' is not a key of extras"),
        ("tables:", "extras: {dtype: bool}\ntables:", 12, "extras must be a mapping"),
        ("tables:", "extras: {mask: {dtype: bool}}\ntables:", 12, "rename that field"),
        ("tables:", "extras: {namedtuple: 'a b', fields: {}}\ntables:", 4, "valid identifiers"),
        ("tables:", "extras: {namedtuple: S, feilds: {}}\ntables:", 4, "did you mean 'fields'"),
        ("tables:", "extras: {namedtuple: , fields: {}}\ntables:", 4, "name of the class"),
        ("environment:", "```yaml\nenvironment:", 1, "remove the Markdown fence"),
        ("  windows:", "  __replaysvc_status:", 10, "reserved"),
        ("  windows:", '  "a\\e[2J":', 10, "['a\\x1b[2J']: a name must be"),
        ("tables:", "version: 2\nshards: 3\ntables:", 4, "upgrade replaysvc"),
        ("tables:", "version: true\ntables:", 4, "must be a number"),
        ("    max_size: 10\n", "\tmax_size: 10\n", 12, "use spaces"),
        ("0.99}", "0.99", 6, "close the bracket"),
        ("max_size: 1000000", "max_size 1000000", 7, "write a colon"),
        ("max_heap", "*heap", 8, "marked &heap"),
        ("max_heap", "&loop [*loop]", 8, "marked &loop"),
        ("max_heap", "!!python/name:os.sep", 8, "remove the tag"),
        ("max_heap", "\0", 8, "control character"),
        ("tables:", "---\ntables:", 4, "second document"),
    ],
)
def test_a_mistake_gets_its_line_and_fix(load_text, old, new, line, message):
    with pytest.raises(SpecError) as error:
        load_text(replaced(old, new))
    assert f"replay.yaml:{line}: " in str(error.value)
    assert message in str(error.value)
    assert str(error.value).isprintable(), "one mistake gives one line of plain text"


def test_discounts_that_do_not_broadcast_are_caught_at_load(load_text):
    text = replaced("tables:", "  reward: {shape: 3, dtype: float32}\ntables:")
    with pytest.raises(SpecError, match=r":7: tables.steps.n_step.discount: .* do not broadcast"):
        load_text(text.replace("0.99", "[0.9, 0.99]"))


def test_all_mistakes_come_at_once_in_the_order_of_the_file(load_text):
    text = TEXT.replace("float32", "flaot32").replace("max_size", "size").replace("5,", "0,")
    with pytest.raises(SpecError) as error:
        load_text(text)
    assert sorted({mistake.line for mistake in error.value.mistakes}) == [2, 3, 5, 6, 7, 10, 12]
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def alias_bomb(template):
    levels = [f"x-{n + 1}: &a{n + 1} " + template.format(*[f"*a{n}"] * 9) for n in range(12)]
    return "\n".join(["x-0: &a0 {k: v}", *levels, TEXT])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is a mapping with the keys"),
        ("tables: {}", "1 to 1000 tables"),
        (b"# caf\xe9\n", "save the file as UTF-8"),
        ("#" * (1 << 20) + "\n", "limit of 1 MiB"),
        ("tables: " + "[" * 100_000, "nested more than 48"),
        ("x-0: &a0 []\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested"),
        (alias_bomb("[" + "{}, " * 9 + "]"), "more than 50,000 values"),
        (alias_bomb("{{<<: [" + "{}, " * 9 + "]}}"), "more than 50,000 values"),
        (TEXT + "extras: " + "[" * 17 + "{dtype: bool}" + "]" * 17, "nested more than 16"),
        (TEXT + "extras: [&x {dtype: bool}" + ", *x" * 4096 + "]", "more than 4096 leaves"),
        (
            TEXT
            + "".join(f"  t{n}: {{episode: {{max_length: 2}}, max_size: 1}}\n" for n in range(99))
            + f"extras: {{a: [&x {{dtype: bool}}{', *x' * 600}]}}",
            "more than 50,000 leaves in all",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_files_past_the_limits_are_refused(load_text, text, message):
    with pytest.raises(SpecError, match=message):
        load_text(text)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(SpecError, match=f"{path.name}: cannot be read"):
            load(path)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 12), st.text("{}[],:-*&!'\"\n\t 0e.x\\", max_size=4)
)
def test_a_damaged_file_loads_or_raises_spec_error(load_text, start, removed, inserted):
    try:
        assert load_text(TEXT[:start] + inserted + TEXT[start + removed :]).tables
    except SpecError as error:
        assert all(mistake.line for mistake in error.mistakes)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(nest_documents, nest_documents)
def test_a_dump_loads_back_equal(load_text, observation, extras):
    config = edited({"environment.observation": observation, "tables.rollouts.extras": extras})
    again = load_text(dump(config))
    assert again == config
    assert repr(again) == repr(config), "named tuples keep their names and order"


def test_a_dump_is_as_short_as_a_file_by_hand(load_text):
    config = load(VERSION_1)
    text = dump(config)
    assert load_text(text) == config
    assert text.count("pixels: {shape: [84, 84, 4], dtype: uint8, frame_stack_axis: 2}") == 1
