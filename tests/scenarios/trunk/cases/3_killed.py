"""What a process wrote before it was killed is read before the end or the reset."""

import contextlib
import os
import select
import signal
import time
from pathlib import Path

from harness import (
    Cue,
    accept,
    accept_fast,
    case,
    connected,
    dial,
    dial_fast,
    die,
    echo,
    heat,
    interposed,
    kernel_bytes,
    listen,
    pattern,
    read_exactly,
    read_to_end,
    reap,
    same,
    spawn,
)

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000
TRANSPORT = os.environ.get("FABSOCK_TRANSPORT", "")


def is_stopped(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/stat")
    return all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in threads)


@case
def killed_after_answers_that_needed_no_wait():
    """The writer is slow, so each request is there when it looks. That must not pass for a stream of writes."""
    rounds = 6

    def peer(sock):
        for _ in range(rounds):
            time.sleep(0.03)
            sock.sendall(read_exactly(sock, 8))
        die()

    with connected(peer, status=-signal.SIGKILL) as sock:
        for turn in range(rounds):
            sock.sendall(pattern(8, turn))
            same(read_exactly(sock, 8), pattern(8, turn))


def outlive(pieces, size):
    """The reader is stopped, so it finds the bytes and the death together. Then it writes before it reads."""

    def reader():
        sock = accept(listener)
        heat(sock)
        before = kernel_bytes(sock)
        os.kill(os.getpid(), signal.SIGSTOP)
        for _ in range(3):
            with contextlib.suppress(ConnectionError):
                sock.send(b"?")
        same(read_exactly(sock, pieces * size), pattern(pieces * size))
        assert kernel_bytes(sock) < before + size

    def writer():
        sock = dial(listener.getsockname())
        echo(sock)
        while not is_stopped(survivor):
            time.sleep(0.005)
        for piece in range(pieces):
            sock.sendall(pattern(size, piece * size))
        die()

    with listen() as listener:
        survivor = spawn(reader)
        reap(spawn(writer), -signal.SIGKILL)
    os.kill(survivor, signal.SIGCONT)
    reap(survivor)


@case
def killed_while_its_reader_is_stopped():
    outlive(2, 5000)


@case
def killed_after_a_burst():
    outlive(10, 100)


def last_words(count, size, last_act, reader_stops):
    """Each stream gets one more write. All stay on the link, unless they are too much for the trunk."""
    written = Cue()

    def reader():
        socks = accept_fast(listener, count)
        before = list(map(kernel_bytes, socks))
        if reader_stops:
            os.kill(os.getpid(), signal.SIGSTOP)
        written.wait()
        for number, sock in enumerate(socks):
            same(read_exactly(sock, size), pattern(size, number))
        # A FIN counts as a byte.
        on_link = sum(kernel_bytes(sock) <= old + 1 for sock, old in zip(socks, before))
        assert on_link == count if count * size < 100_000 else 0 < on_link < count, on_link
        for sock in socks if last_act == signal.SIGKILL else []:
            same(read_to_end(sock), b"")

    def writer():
        socks = dial_fast(listener.getsockname(), count)
        while reader_stops and not is_stopped(survivor):
            time.sleep(0.005)
        time.sleep(0 if reader_stops else 0.1)
        with select.epoll() as ready:
            # After several events the library expects more writes, and puts off the push.
            for sock in socks:
                ready.register(sock, select.EPOLLOUT)
            ready.poll()
        began = time.monotonic()
        for number, sock in enumerate(socks):
            sock.sendall(pattern(size, number))
        assert time.monotonic() < began + 10
        os.kill(os.getpid(), last_act)

    with listen() as listener:
        survivor = spawn(reader)
        victim = spawn(writer)
    if last_act == signal.SIGKILL:
        reap(victim, -signal.SIGKILL)
    else:
        os.waitpid(victim, os.WUNTRACED)
    written.give()
    os.kill(survivor, signal.SIGCONT)
    reap(survivor)
    if last_act != signal.SIGKILL:
        os.kill(victim, signal.SIGKILL)
        reap(victim, -signal.SIGKILL)


if TRANSPORT == "sockets":

    @case
    def a_stopped_writers_last_words_arrive():
        last_words(20, 100, signal.SIGSTOP, reader_stops=False)

    @case
    def a_killed_writers_streams_end_cleanly():
        last_words(20, 100, signal.SIGKILL, reader_stops=True)

    @case
    def last_words_that_overfill_the_trunk_neither_hang_nor_get_lost():
        last_words(200, 8000, signal.SIGKILL, reader_stops=True)


@contextlib.contextmanager
def service_thread_held(pid):
    """As on a machine so loaded that the thread does not get to run."""
    (thread,) = {int(name) for name in os.listdir(f"/proc/{pid}/task")} - {pid}
    same(interposed.ptrace(PTRACE_SEIZE, thread, None, None), 0)
    same(interposed.ptrace(PTRACE_INTERRUPT, thread, None, None), 0)
    os.waitpid(thread, WAIT_FOR_THREADS)
    yield
    same(interposed.ptrace(PTRACE_DETACH, thread, None, None), 0)


def killed_while_the_readers_service_thread_is_late():
    """The reader's hand-back for good gives up waiting, and must not take a dead peer for a slow one."""
    fast, held, dead, left = Cue(), Cue(), Cue(), Cue()

    def reader():
        sock = accept(listener)
        heat(sock)
        fast.give()
        dead.wait()
        interposed.fdopen(os.dup(sock.fileno()), b"r")
        left.give()
        same(read_to_end(sock), b"last")

    def writer():
        sock = dial(listener.getsockname())
        echo(sock)
        held.wait()
        sock.sendall(b"last")
        die()

    with listen() as listener:
        survivor, victim = spawn(reader), spawn(writer)
    fast.wait()
    with service_thread_held(survivor):
        held.give()
        reap(victim, -signal.SIGKILL)
        dead.give()
        # The thread may have been stopped with a lock that the reader needs.
        select.select([left.reader], [], [], 3)
    reap(survivor)


if TRANSPORT == "shm":
    case(killed_while_the_readers_service_thread_is_late)
