"""Streams between two processes that share one trunk. Each case fails if the kernel carries any of their bytes."""

import contextlib
import mmap
import os
import select
import threading
import time
from pathlib import Path

from harness import Cue, accept_fast, case, dial_fast, kernel_bytes, listen, pattern, read_exactly, reap, same, spawn

# The kernel also pushes held frames, but after 200 ms, so it would not finish by any deadline.
ROUNDS = 1000


@contextlib.contextmanager
def on_trunk(count, peer):
    """Yield the accepted ends of so many fast streams; peer(socks) runs on the others in a child."""
    done = Cue()

    def child(address):
        socks = dial_fast(address, count)
        peer(socks)
        done.wait()

    with listen() as listener:
        pid = spawn(child, listener.getsockname())
        socks = accept_fast(listener, count)
    before = list(map(kernel_bytes, socks))
    yield socks
    same(list(map(kernel_bytes, socks)), before)
    done.give()
    reap(pid)


def ping(sock, rounds):
    for number in range(rounds):
        sock.sendall(b"%8d" % number)
        same(read_exactly(sock, 8), b"%8d" % number)


def pong(sock, rounds):
    for _ in range(rounds):
        sock.sendall(read_exactly(sock, 8))


@case
def unread_streams_delay_no_other():
    length = 60_000  # together, several times what the trunk's ring holds

    def peer(socks):
        # A stream that is not read at all would be handed back.
        sips = ROUNDS // 20
        for sip in range(sips):
            pong(socks[0], 20)
            for number, sock in enumerate(socks[1:]):
                same(sock.recv(1), pattern(1, number + sip))
        for number, sock in enumerate(socks[1:]):
            same(read_exactly(sock, length - sips), pattern(length - sips, number + sips))
        pong(socks[0], 1)

    with on_trunk(32, peer) as socks:
        for number, sock in enumerate(socks[1:]):
            sock.sendall(pattern(length, number))
        ping(socks[0], ROUNDS + 1)


@case
def bulk_does_not_starve_small_messages():
    block = pattern(1 << 18)

    def swallow(sock):
        while read_exactly(sock, 1) == b"+":
            same(read_exactly(sock, len(block)), block)
        sock.sendall(b"!")

    def pour(sock):
        while not enough.is_set():
            sock.sendall(b"+" + block)
            poured.release()
        sock.sendall(b".")

    def beside(work, socks):
        threads = [threading.Thread(target=work, args=[sock], daemon=True) for sock in socks]
        for thread in threads:
            thread.start()
        return threads

    def peer(socks):
        beside(swallow, socks[1:])
        pong(socks[0], 200)

    enough, poured = threading.Event(), threading.Semaphore(0)
    with on_trunk(5, peer) as socks:
        beside(pour, socks[1:])
        for _ in range(200):
            poured.acquire()
            ping(socks[0], 1)
        enough.set()
        for sock in socks[1:]:
            same(read_exactly(sock, 1), b"!")


def write_and_leave(await_reader, answer):
    """Writes without a pause are held for more, and here nothing follows that the library could see."""

    def peer(socks):
        for _ in range(ROUNDS):
            same(read_exactly(socks[0], 6), b"abcdef")
            answer()

    with on_trunk(1, peer) as socks:
        for _ in range(ROUNDS):
            for letter in b"abcdef":
                socks[0].send(bytes([letter]))
            await_reader()


@case
def held_frames_leave_while_the_program_sleeps():
    cue = Cue()
    write_and_leave(cue.wait, cue.give)


@case
def held_frames_leave_while_the_program_computes():
    flag = mmap.mmap(-1, 1)

    def compute():
        while not flag[0]:
            pass
        flag[0] = 0

    write_and_leave(compute, lambda: flag.__setitem__(0, 1))


def service_thread_sleeps():
    (thread,) = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid()}
    status = Path(f"/proc/self/task/{thread}/status").read_text()
    return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])


@case
def paced_writes_wait_for_no_timer():
    """The service thread would wake for each one."""
    with on_trunk(1, lambda socks: read_exactly(socks[0], 500)) as socks:
        before, began = service_thread_sleeps(), time.monotonic()
        for _ in range(500):
            socks[0].send(b"!")
            time.sleep(0.001)
        assert service_thread_sleeps() - before < 100 + 20 * (time.monotonic() - began)


@case
def a_frame_held_for_other_events_leaves():
    cue = Cue()

    def peer(socks):
        for _ in range(ROUNDS):
            same(read_exactly(socks[0], 1), b"!")
            cue.give()

    with on_trunk(4, peer) as socks, select.epoll() as ready:
        for sock in socks:
            ready.register(sock, select.EPOLLOUT)
        for _ in range(ROUNDS):
            same(len(ready.poll()), 4)
            socks[0].send(b"!")
            cue.wait()
