"""A trunk that is cut, or that brings a bad frame. The ends are children, and this process does the harm."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import time

from harness import (
    Cue,
    accept_fast,
    case,
    dial_fast,
    interposed,
    kernel_bytes,
    listen,
    pattern,
    read_exactly,
    read_to_end,
    reap,
    reason_of,
    same,
    spawn,
    stop,
)

SYS_PIDFD_GETFD, SO_ATTACH_FILTER = 438, 26
ON_TCP = os.environ.get("FABSOCK_TRANSPORT") == "sockets"


def wait_until(condition):
    """The runner has the deadline."""
    while not condition():
        time.sleep(0.005)


def carriers_of(pid, port):
    """Copies of the child's IP sockets, but for listeners and the program's own."""
    process, found = os.pidfd_open(pid), []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2 and os.readlink(f"/proc/{pid}/fd/{name}").startswith("socket:"):
                copy = interposed.syscall(SYS_PIDFD_GETFD, process, int(name), 0)
                assert copy >= 0, os.strerror(ctypes.get_errno())
                found.append(socket.socket(fileno=copy))
    os.close(process)
    return [
        sock
        for sock in found
        if sock.family in (socket.AF_INET, socket.AF_INET6)
        and not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        and (sock.type == socket.SOCK_DGRAM or port not in (sock.getsockname()[1], sock.getpeername()[1]))
    ]


def silence(sock):
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))


def reset(sock):
    same(interposed.connect(sock.fileno(), bytes(16), 16), 0)  # AF_UNSPEC


def lose_nothing(harm):
    """At the cut, each direction of each stream has bytes that were read, bytes that were not, and more to come."""
    count, read, unread, later = 32, 7_001, 9_002, 11_003
    poised, harmed = Cue(), Cue()

    def talk(socks, mine, theirs):
        before = list(map(kernel_bytes, socks))
        for number, sock in enumerate(socks):
            sock.sendall(pattern(read + unread, mine + number))
        for number, sock in enumerate(socks):
            same(read_exactly(sock, read), pattern(read, theirs + number))
        same(list(map(kernel_bytes, socks)), before)
        poised.give()
        harmed.wait()
        for number, sock in enumerate(socks):
            sock.sendall(pattern(later, mine + number + read + unread))
        taken, waiting = read, socks
        while waiting := [sock for sock in waiting if reason_of(sock) != "link-failed"]:
            # A stream that is not read at all would be handed back before the trunk's watch could see anything.
            for number, sock in enumerate(socks):
                same(sock.recv(1), pattern(1, theirs + number + taken))
            taken += 1
            time.sleep(0.005)
        for sock in socks:
            sock.sendall(b".")  # a shutdown changes the reason, so each end waits until the other has seen it
        rest = read + unread + later - taken
        for number, sock in enumerate(socks):
            same(read_exactly(sock, rest + 1), pattern(rest, theirs + number + taken) + b".")
            sock.shutdown(socket.SHUT_WR)
        for sock, old in zip(socks, before):
            same(read_to_end(sock), b"")
            assert kernel_bytes(sock) >= old + later

    with listen() as listener:
        address = listener.getsockname()
        ends = [
            spawn(lambda: talk(accept_fast(listener, count), 0, 500)),
            spawn(lambda: talk(dial_fast(address, count), 500, 0)),
        ]
    for _ in ends:
        poised.wait()
    carriers = carriers_of(ends[0], address[1])
    assert carriers
    for carrier in carriers:
        harm(carrier)
    for _ in ends:
        harmed.give()
    for end in ends:
        reap(end)


@case
def a_silent_trunk_hands_all_its_streams_back():
    lose_nothing(silence)


def a_reset_trunk_hands_all_its_streams_back():
    lose_nothing(reset)


def bytes_received(sock):
    return struct.unpack_from("Q", sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]


def damage(receiver, sender, message):
    """Takes the record that bears the message from a stopped receiver's socket, and sends it again, a bit changed."""
    taken = b""
    while len(taken) < len(message):
        select.select([receiver], [], [])
        taken += receiver.recv(1 << 16)
    assert message[:16] not in taken
    sender.sendall(taken[:-1] + bytes([taken[-1] ^ 1]))


def a_bad_frame_ends_its_trunk_and_no_other():
    message = pattern(1000)
    poised, stopped, first_is_fast, done = Cue(), Cue(), Cue(), Cue()

    def victim(listener):
        socks = accept_fast(listener, 4)
        first_is_fast.give()
        others = accept_fast(listener, 4)
        before = list(map(kernel_bytes, others))
        poised.give()
        for sock in socks:
            wait_until(lambda: reason_of(sock) == "peer-broken")
        same(read_exactly(socks[0], len(message)), message)
        for sock in socks + others:
            sock.sendall(b"?")
            same(read_exactly(sock, 1), b"!")
        same(list(map(kernel_bytes, others)), before)
        done.give()
        done.give()

    def answer(socks):
        for sock in socks:
            same(read_exactly(sock, 1), b"?")
            sock.sendall(b"!")
        done.wait()

    def liar(address):
        socks = dial_fast(address, 4)
        stopped.wait()
        socks[0].sendall(message)
        answer(socks)

    with listen() as listener:
        address = listener.getsockname()
        ends = [spawn(victim, listener)]
    ends.append(spawn(liar, address))
    first_is_fast.wait()
    ends.append(spawn(lambda: answer(dial_fast(address, 4))))
    poised.wait()
    sender = min(carriers_of(ends[1], address[1]), key=bytes_received)
    (receiver,) = [sock for sock in carriers_of(ends[0], address[1]) if sock.getpeername() == sender.getsockname()]
    stop(ends[0])
    stopped.give()
    damage(receiver, sender, message)
    os.kill(ends[0], signal.SIGCONT)
    for end in ends:
        reap(end)


# These two work on the provider's TCP connections.
if ON_TCP:
    case(a_reset_trunk_hands_all_its_streams_back)
    case(a_bad_frame_ends_its_trunk_and_no_other)
