"""Sessions of sequences that Triton's clients left open."""

import pytest

import trtc
from state_support import lstm
from support import assert_same, floats, saved_and_loaded
from trtc.errors import UsageError
from trtc.serving.sequences import Sequences


def test_an_abandoned_sequence_gives_up_its_session_and_leaves_nothing_in_it(tmp_path):
    model, feed = (
        saved_and_loaded(trtc.compile(lstm(), "orin", state=True, verify=False), tmp_path),
        {"x": floats(1, 1, 3)},
    )
    sequences = Sequences(model, idle=0)
    first = sequences.run(1, True, False, feed)["y"]
    assert_same([sequences.run(2, True, False, feed)["y"]], [first])
    with pytest.raises(UsageError, match="start it again"):
        sequences.run(1, False, False, feed)
