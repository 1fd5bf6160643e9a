"""Random damage to a file, for fuzzing the parsers of training checkpoints."""

import warnings

from hypothesis import strategies as st

import weightsmith as ws

# The pickles and headers come first in their files.
edits = st.lists(st.tuples(st.integers(0, 8000), st.integers(0, 255)), min_size=1, max_size=3)


def edited(sound, changes):
    data = bytearray(sound)
    for position, byte in changes:
        data[position % len(data)] = byte
    return data


def is_refused(folder):
    """Any other failure than an `InputError` is raised."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ws.load(folder).state_dict(allow_nonfinite=True)
        except ws.InputError:
            return True
    return False
