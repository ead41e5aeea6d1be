import multiprocessing
import os
import socket
from pathlib import Path

import pytest

from warmpix.core.segments import Segment, receive_segment, send_segment


def uses(name):
    """How many descriptors and mappings this process has of the segments of that name."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return sum(name in link for link in links), Path("/proc/self/maps").read_text().count(name)


@pytest.mark.parametrize("closed", [False, True])
def test_a_mapping_outlasts_its_segment_and_ends_with_its_last_view(closed):
    segment = Segment.new("outlasted", 100)
    view = segment.map()[10:20].data
    assert uses("outlasted") == (1, 1)
    if closed:
        segment.close()
    else:
        del segment
    assert (uses("outlasted"), bytes(view)) == ((0, 1), bytes(10))
    del view
    assert uses("outlasted") == (0, 0)


def test_a_closed_segment_leaves_its_descriptors_next_owner_alone():
    with Segment.new("first") as first:
        number = first.descriptor
    second = Segment.new("second", 5)
    assert second.descriptor == number
    first.close()
    del first
    assert second.size == 5


def test_a_loan_lasts_until_its_last_descriptor_and_its_last_view_are_gone():
    segment = Segment.new("lent", 100)
    assert not segment.is_lent
    loan = segment.lend()
    copy = Segment(os.dup(loan.descriptor))
    loan.close()
    assert segment.is_lent
    view = copy.map(read_only=True)[10:20].data
    copy.close()
    assert segment.is_lent
    del view
    assert not segment.is_lent


def test_views_follow_it_as_it_grows():
    segment = Segment.new("growing")
    segment.write([b"ab", b"cd"])
    early = segment.view(1, 3)
    assert (bytes(early), early.readonly) == (b"bc", True)
    segment.write([b"xyz", bytes(10_000), b"end"])
    assert (bytes(early), bytes(segment.view(10_003, 10_006))) == (b"yz", b"end")


def test_a_peer_shares_its_memory_but_cannot_shrink_it():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs, Segment.new("sent", 8) as sent:
        send_segment(ours, b"nothing", None)
        send_segment(ours, b"memory", sent)
        assert receive_segment(theirs, 16) == (b"nothing", None)
        message, received = receive_segment(theirs, 16)
        received.map()[:] = 7
        assert (message, sent.map().tolist()) == (b"memory", [7] * 8)
        with pytest.raises(PermissionError):
            os.ftruncate(received.descriptor, 4)


def test_it_crosses_a_pipe_of_multiprocessing_and_outlasts_the_senders():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        with Segment.new("piped") as sent:
            sent.write([b"files"])
            ours.send(sent)
        assert bytes(theirs.recv().view(0, 5)) == b"files"
