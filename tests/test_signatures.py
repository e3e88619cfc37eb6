"""Every public call's signature, its annotations, and its answer to a mistyped option."""

import importlib
import inspect
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import replaysvc
from replaysvc import SpecError, adders, datasets, views
from tests.test_public_names import PUBLIC

PINNED = Path(__file__).with_name("signatures.txt")


def public_calls():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield label, value
            elif inspect.isclass(value):
                for key, member in inspect.getmembers(value, callable):
                    is_ours = str(getattr(member, "__module__", "")).startswith("replaysvc")
                    if is_ours and (key == "__init__" or key[0] != "_"):
                        yield f"{label}.{key}", member


def plain(function):
    """What a caller depends on: the parameters' names, kinds and defaults."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_the_signatures_are_the_pinned_ones():
    """A released one may only gain optional arguments. REPLAYSVC_PIN_SIGNATURES=1 pins them."""
    lines = [f"{label}{plain(function)}" for label, function in public_calls()]
    for options in (adders.AdderOptions, datasets.ReadOptions, datasets.PassOptions):
        lines.append(f"{options.__name__}: {', '.join(sorted(options.__annotations__))}")
    if os.environ.get("REPLAYSVC_PIN_SIGNATURES"):
        PINNED.write_text("\n".join(lines) + "\n")
    assert lines == PINNED.read_text().splitlines()


def test_no_public_call_takes_options_of_any_type_or_returns_any():
    for label, function in public_calls():
        if not label.startswith("replaysvc.Config."):  # its keywords are its fields
            assert not re.search(r"\*\*\w+: '?Any|-> '?Any", str(inspect.signature(function))), (
                label
            )


CLIENT = replaysvc.connect("localhost:1", 0)
MISTYPED = {
    "max_delay": [
        lambda **k: CLIENT.adder("t", **k),
        lambda **k: CLIENT.vector_adder("t", 2, **k),
        lambda **k: adders.NStepTransitionAdder(CLIENT, 1, 1, **k),
        lambda **k: adders.SequenceAdder(CLIENT, 1, 1, **k),
        lambda **k: adders.EpisodeAdder(CLIENT, 2, **k),
    ],
    "read_ahead": [
        lambda **k: CLIENT.batches("t", 1, **k),
        lambda **k: CLIENT.dataset("t", 1, **k),
        lambda **k: CLIENT.distributed_dataset(None, "t", 1, **k),
        lambda **k: CLIENT.jax_batches("t", 1, **k),
        lambda **k: CLIENT.torch_dataset("t", 1, **k),
    ],
    "pad_to": [lambda **k: replaysvc.SavedReplay.batches(None, "t", 1, **k)],
}


@pytest.mark.parametrize(
    ("option", "call"), [(option, call) for option in MISTYPED for call in MISTYPED[option]]
)
def test_a_mistyped_option_gets_the_same_error_at_the_call(option, call):
    typed = option[:2] + option[3:]
    with pytest.raises(TypeError, match=f"no option '{typed}': did you mean '{option}'") as error:
        call(**{typed: 1})
    assert isinstance(error.value, SpecError)


@pytest.mark.parametrize("call", MISTYPED["read_ahead"])
def test_a_timeout_for_a_reader_is_pointed_to_connect(call):
    with pytest.raises(TypeError, match=r"no option 'timeout': .* connect\(address, timeout="):
        call(timeout=1)


def test_views_pickle():
    for view in (views.NStep(3, 0.9), views.Window(4, "skip", ["state"]), views.Hindsight(max)):
        assert pickle.loads(pickle.dumps(view)) == view


def test_a_type_checker_knows_the_options_and_a_samples_data(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text("""
import replaysvc
replay = replaysvc.connect("localhost:8000")
reveal_type(next(replay.batches("t", 1, view=replaysvc.views.Window(4))).data)
replay.batches("t", 1, read_ahed=1)
replay.adder("t", when_full="block")
""")
    root = Path(replaysvc.__file__).parent
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=root.parent, capture_output=True, text=True).stdout
    assert (root / "py.typed").exists()
    assert "fallback=replaysvc.specs.samples.Step" in report
    assert 'Unexpected keyword argument "read_ahed"' in report
    assert 'Argument "when_full"' in report
    assert "Found 2 errors" in report
