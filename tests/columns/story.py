"""An environment with every kind of field, each of which follows from the number of its row."""

import dm_env
import numpy as np
import tree

from replaysvc import Ragged
from tests.model import leaf

HEIGHT, WIDTH = 24, 40
ENVIRONMENT = {
    "observation": {
        "number": leaf(dtype="int32"),
        "mission": leaf(dtype="string"),
        "tokens": leaf(None, dtype="int32", max_length=8),
        "camera": leaf(HEIGHT, WIDTH, 3, dtype="uint8", codec="jpeg"),
    },
    "action": {
        "number": leaf(dtype="int32"),
        "say": leaf(2, dtype="string"),
        "points": leaf(2, None, 3, max_length=4),
    },
}
EXTRAS = {"number": leaf(dtype="int32"), "words": leaf(None, dtype="string", max_length=3)}


def observation(n):
    """Row 0 is padding."""
    ramp = np.arange(HEIGHT)[:, None, None] + np.arange(WIDTH)[:, None] + np.array([0, 20, 40])
    return {
        "number": n,
        "mission": f"go to é {n}\0" * (n % 3),
        "tokens": list(range(n, n + n % 9)),
        "camera": ((ramp + n * 37 % 150) * (n > 0)).astype(np.uint8),
    }


def action(n):
    say = [b"\xff" * (n % 200), str(n or "")]
    return {"number": n, "say": say, "points": [np.full((k, 3), n) for k in (n % 5, n % 2)]}


def extras(n):
    return {"number": n, "words": ["", f"w{n}", "ü"][: n % 4]}


def play(adder, first, steps):
    """An episode of the rows from `first` on."""
    adder.add_first(dm_env.restart(observation(first)))
    for n in range(first, first + steps):
        make = dm_env.termination if n == first + steps - 1 else dm_env.transition
        adder.add(action(n), make(1.0, observation(n + 1)), extras(n))


def together(values):
    """One value for each environment, as a vector adder takes them."""
    return {key: [value[key] for value in values] for key in values[0]}


def as_bytes(text):
    return tree.map_structure(lambda x: x.encode() if isinstance(x, str) else x, text)


def unpadded(values, lengths):
    """Nested lists, after checking that the padding is zeros."""
    if np.ndim(lengths):
        return [unpadded(*pair) for pair in zip(values, lengths, strict=True)]
    assert all(x in (0, b"") for x in values[lengths:].flat)
    return values[:lengths].tolist()


def assert_true_to_numbers(data):
    """Every field of a batch of transitions or of windows is that of the row that it names."""
    parts = [(data.observation, observation), (data.action, action), (data.extras, extras)]
    if hasattr(data, "next_observation"):
        parts.append((data.next_observation, observation))
    assert data.observation["number"].any()
    for fields, make in parts:
        for index in np.ndindex(fields["number"].shape):
            for key, expected in make(int(fields["number"][index])).items():
                field = fields[key]
                if isinstance(field, Ragged):
                    assert field.lengths.dtype == np.int32
                    found = unpadded(field.values[index], field.lengths[index])
                    expected = [x.tolist() for x in expected] if key == "points" else expected
                    assert found == as_bytes(expected), key
                elif key == "camera":
                    error = np.abs(field[index].astype(int) - expected).max()
                    assert field.dtype == np.uint8 and error <= 4 * expected.any()
                else:
                    assert field[(*index, ...)].tolist() == as_bytes(expected), key
