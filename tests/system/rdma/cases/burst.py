"""A case for the conformance runner: a NIC has credits for only a few dozen messages."""

import os
import signal

from harness import case, connected, kernel_bytes, pattern, read_exactly, same, stop

COUNT, SIZE = 200, 50


@case
def a_burst_of_small_writes_is_taken_while_the_peer_is_away():
    def peer(sock):
        sock.sendall(read_exactly(sock, COUNT * SIZE))
        sock.recv(1)

    with connected(peer) as sock:
        before = kernel_bytes(sock)
        stop(sock.peer_pid)
        sock.setblocking(False)
        for number in range(COUNT):
            try:
                same(sock.send(pattern(SIZE, number * SIZE)), SIZE)
            except BlockingIOError:
                raise AssertionError(f"EAGAIN after {number} writes") from None
        os.kill(sock.peer_pid, signal.SIGCONT)
        sock.setblocking(True)
        same(read_exactly(sock, COUNT * SIZE), pattern(COUNT * SIZE))
        same(kernel_bytes(sock), before)
