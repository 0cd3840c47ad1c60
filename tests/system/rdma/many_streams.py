#!/usr/bin/env python3
"""Usage: many_streams.py COUNT GATE, under the preload, with CONFORMANCE_ADDRESS and CONFORMANCE_HEAT_SECONDS set.

Makes COUNT streams to an echoing child busy until the kernel carries none of them. Then prints "fast", keeps all of
them busy until the file GATE exists, and fails if the kernel has carried a byte meanwhile. Checks every byte.
"""

import os
import sys
import time
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[2] / "scenarios/conformance"))
import harness  # noqa: E402
from requester import Stream, exchange  # noqa: E402

COUNT, GATE = int(sys.argv[1]), sys.argv[2]
# Twice the trunk's ring. With more under way in the emulator, replies lie unread for so long that they are handed back.
MOST_UNDER_WAY = 1 << 19


def count_on_kernel(streams, lengths):
    """Has a message of each length under way on many streams at once, and counts those that used the kernel."""
    before = [harness.kernel_bytes(stream.sock) for stream in streams]
    for length in lengths:
        group = MOST_UNDER_WAY // length
        for first in range(0, len(streams), group):
            exchange(streams[first : first + group], length)
    return sum(harness.kernel_bytes(stream.sock) != old for stream, old in zip(streams, before))


def lengths_until_gate():
    yield from (1, 1000, 9001)
    print("fast", flush=True)
    while not os.path.exists(GATE):
        yield 64


def main():
    with harness.listen() as listener:
        server = harness.spawn(harness.echo_on_epoll, listener, COUNT, 1 << 16)
        address = listener.getsockname()
    streams = [Stream(address, number) for number in range(COUNT)]
    deadline = time.monotonic() + harness.HEAT_SECONDS
    while slow := count_on_kernel(streams, [64] * 4):
        assert time.monotonic() < deadline, f"{slow} streams are still on the kernel"
    slow = count_on_kernel(streams, lengths_until_gate())
    assert not slow, f"{slow} streams went back to the kernel"
    for stream in streams:
        stream.sock.close()
    harness.reap(server)
    print("done")


main()
