import numpy as np


def play(buffer, lengths, first=0, last_is_open=False):
    """Episodes whose observations and actions count their steps from `first`."""
    for index, length in enumerate(lengths):
        for n in range(first, first + length):
            ends = n == first + length - 1 and not (last_is_open and index == len(lengths) - 1)
            buffer.add(np.float32(n), n, 1.0, np.float32(n + 1), ends, False)
        first += length
    return buffer
