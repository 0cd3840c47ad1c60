"""An epoll set that is itself waited for is ready exactly when it has an event, while its streams stay fast."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time

from harness import (
    Cue,
    HEAT_SECONDS,
    REQUIRE_FAST,
    accept,
    case,
    connected,
    dial,
    echo,
    kernel_bytes,
    listen,
    read_exactly,
    reap,
    same,
    spawn,
)

_PATIENCE = 30


def _by_select(inner):
    return lambda seconds: bool(select.select([inner], [], [], seconds)[0])


def _by_poll(inner):
    outer = select.poll()
    outer.register(inner, select.POLLIN)
    return lambda seconds: bool(outer.poll(seconds * 1000))


def _by_epoll(inner, flags=0):
    outer = select.epoll()
    outer.register(inner, select.EPOLLIN | flags)
    return lambda seconds: bool(outer.poll(seconds))


def _echo_to_end(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def _each_way(peer=_echo_to_end, status=0, events=select.EPOLLIN):
    """Yields a fast stream, its set, and a function that waits for the set."""
    for way in _by_select, _by_poll, _by_epoll:
        with connected(peer, status) as sock, select.epoll() as inner:
            inner.register(sock, events)
            yield sock, inner, way(inner)


def _repeat_until_fast(socks, rounds):
    """A loaded machine may cause a hand-back, which passes."""
    deadline = time.monotonic() + HEAT_SECONDS
    while True:
        before = sum(map(kernel_bytes, socks))
        rounds()
        fast = sum(map(kernel_bytes, socks)) == before
        if fast or not REQUIRE_FAST:
            return
        assert time.monotonic() < deadline, "the streams are on kernel TCP"


@case
def outer_waiter_is_woken_for_each_event_and_no_other():
    def rounds():
        for count in range(300):
            assert not wait(0)
            sock.sendall(b"x")
            assert wait(_PATIENCE) and wait(0)
            if count % 2:
                same(inner.poll(0), [(sock.fileno(), select.EPOLLIN)])
                assert wait(0)
            same(sock.recv(9), b"x")
        assert not wait(0.05)

    for sock, inner, wait in _each_way():
        _repeat_until_fast([sock], rounds)


@case
def outer_waiter_uses_up_no_edge_and_no_shot():
    for flag in select.EPOLLET, select.EPOLLONESHOT:
        for sock, inner, wait in _each_way(events=select.EPOLLIN | flag):
            for _ in range(100):
                inner.modify(sock, select.EPOLLIN | flag)
                sock.sendall(b"x")
                assert wait(_PATIENCE) and wait(0)
                same(inner.poll(0), [(sock.fileno(), select.EPOLLIN)])
                same(sock.recv(9), b"x")
                assert not wait(0)


@case
def outer_waiter_sees_the_sets_other_members():
    for sock, inner, wait in _each_way():
        cue = Cue()
        inner.register(cue.reader, select.EPOLLIN | select.EPOLLET)
        sock.sendall(b"x")
        assert wait(_PATIENCE)
        same(sock.recv(9), b"x")
        cue.give()
        assert wait(0)
        same(inner.poll(0), [(cue.reader, select.EPOLLIN)])
        assert not wait(0)


@case
def outer_waiter_sleeps_through_an_upgrade():
    for way in _by_select, _by_poll, _by_epoll:
        with select.epoll() as inner:
            wait, woken = way(inner), []
            waiter = threading.Thread(target=lambda wait=wait, woken=woken: woken.append(wait(_PATIENCE)))

            def prepare(sock, inner=inner, waiter=waiter):
                inner.register(sock, select.EPOLLRDHUP)
                waiter.start()

            with connected(lambda sock: sock.recv(1), while_cold=prepare) as sock:
                same(woken, [])
                sock.sendall(b"x")
                waiter.join()
                same(woken, [True])


@case
def outer_and_inner_waiters_are_both_woken():
    for sock, inner, wait in _each_way():
        for _ in range(50):
            found = []
            waiter = threading.Thread(target=lambda inner=inner, found=found: found.extend(inner.poll(_PATIENCE)))
            waiter.start()
            sock.sendall(b"x")
            assert wait(_PATIENCE)
            waiter.join()
            same(found, [(sock.fileno(), select.EPOLLIN)])
            same(sock.recv(9), b"x")


@case
def outer_waiter_outlasts_a_stopped_peer():
    for sock, _, wait in _each_way():
        os.kill(sock.peer_pid, signal.SIGSTOP)
        os.waitpid(sock.peer_pid, os.WUNTRACED)
        sock.sendall(b"x")
        assert not wait(0.7)
        os.kill(sock.peer_pid, signal.SIGCONT)
        assert wait(_PATIENCE)
        same(sock.recv(9), b"x")


@case
def outer_waiter_sees_a_killed_peers_last_bytes():
    def peer(sock):
        sock.recv(1)
        sock.sendall(b"last")
        os.kill(os.getpid(), signal.SIGKILL)

    for sock, inner, wait in _each_way(peer, -signal.SIGKILL):
        assert not wait(0)
        sock.sendall(b"x")
        assert wait(_PATIENCE)
        same(read_exactly(sock, 4), b"last")
        assert wait(_PATIENCE)
        with contextlib.suppress(ConnectionResetError):
            same(sock.recv(9), b"")
        inner.unregister(sock)
        assert not wait(0.1)


@case
def outer_waiter_serves_many_streams():
    def peer(address):
        socks = {sock.fileno(): sock for sock in (dial(address) for _ in range(100))}
        with select.epoll() as poller:
            for sock in socks.values():
                poller.register(sock, select.EPOLLIN)
            while all((data := socks[fd].recv(9)) and socks[fd].send(data) for fd, _ in poller.poll()):
                pass

    def rounds():
        for _ in range(20):
            left = {sock.fileno(): sock for sock in socks if sock.send(b"x")}
            while left:
                assert wait(_PATIENCE)
                events = inner.poll(0, 7)
                assert events
                for fd, _ in events:
                    same(left.pop(fd).recv(9), b"x")
            assert not wait(0)

    for way in _by_select, _by_poll, _by_epoll:
        with listen() as listener, select.epoll() as inner:
            pid = spawn(peer, listener.getsockname())
            socks, wait = [accept(listener) for _ in range(100)], way(inner)
            for sock in socks:
                inner.register(sock, select.EPOLLIN)
            _repeat_until_fast(socks, rounds)
            os.kill(pid, signal.SIGKILL)
            reap(pid, -signal.SIGKILL)
            for sock in socks:
                sock.close()


@case
def outer_waiters_that_only_the_kernel_can_serve_are_woken():
    def by_edge(inner):
        return _by_epoll(inner, select.EPOLLET)

    def by_third_level(inner, way=_by_epoll):
        middle = select.epoll()
        middle.register(inner, select.EPOLLIN)
        wait = way(middle)
        return lambda seconds, _=middle: wait(seconds)

    def by_closed_descriptor(inner):
        copy = select.epoll.fromfd(os.dup(inner.fileno()))
        with copy:
            return _by_epoll(copy)

    for way in by_edge, by_third_level, lambda inner: by_third_level(inner, _by_poll), by_closed_descriptor:
        with connected(_echo_to_end) as sock, select.epoll() as inner:
            inner.register(sock, select.EPOLLIN)
            wait = way(inner)
            for _ in range(200):
                assert not wait(0)
                sock.sendall(b"x")
                assert wait(_PATIENCE)
                same(sock.recv(9), b"x")


def _start_heir(poller, code):
    """A program that inherits the set as `fd`."""
    os.set_inheritable(poller.fileno(), True)
    command = [sys.executable, "-c", f"import os, select; fd = {poller.fileno()}; {code}"]
    return spawn(os.execv, sys.executable, command)


@case
def set_that_an_heir_has_closed_keeps_streams_fast():
    """The shape of Erlang's VM, which starts a helper."""
    with select.epoll() as poller:
        reap(_start_heir(poller, "os.closerange(3, 100)"))
        with connected(_echo_to_end, while_cold=lambda sock: poller.register(sock, select.EPOLLIN)):
            pass


@case
def heir_that_keeps_a_set_is_woken():
    wait = f"assert select.epoll.fromfd(fd).poll({_PATIENCE}) == [(99, select.EPOLLRDHUP)]"
    copy = "copy = os.dup(fd); os.close(fd); fd = copy; "
    fork = "os.fork() and (os.close(fd), os._exit(os.wait()[1] > 0)); "
    for code in wait, copy + wait, fork + wait:
        with select.epoll() as poller, listen() as listener:
            heir = _start_heir(poller, code)
            pid = spawn(lambda listener=listener: echo(dial(listener.getsockname())))
            with accept(listener) as accepted, socket.socket(fileno=os.dup2(accepted.fileno(), 99)) as sock:
                poller.register(sock, select.EPOLLRDHUP)
                before = kernel_bytes(sock)
                for message in [b"h" * 64] * 3000 + [b"e" * 64]:
                    sock.sendall(message)
                    same(read_exactly(sock, 64), message)
                assert kernel_bytes(sock) - before >= 2 * 64 * 3000
                reap(pid)
                reap(heir)


@case
def shot_that_is_never_armed_again_leaves_a_stream_fast():
    """Erlang moves a busy socket on to a second set. A shot that has not fired must still do so."""
    with select.epoll() as fired, select.epoll() as second:

        def prepare(sock):
            fired.register(sock, select.EPOLLOUT | select.EPOLLONESHOT)
            same(len(fired.poll(_PATIENCE)), 1)
            second.register(sock, select.EPOLLIN)

        with connected(_echo_to_end, while_cold=prepare) as sock:
            same(fired.poll(0), [])
            fired.modify(sock, select.EPOLLOUT | select.EPOLLONESHOT)
            same(fired.poll(_PATIENCE), [(sock.fileno(), select.EPOLLOUT)])

    with select.epoll() as armed, select.epoll() as second, listen() as listener:
        pid = spawn(lambda: _echo_to_end(dial(listener.getsockname())))
        with accept(listener) as sock:
            armed.register(sock, select.EPOLLIN | select.EPOLLONESHOT)
            second.register(sock, select.EPOLLIN)
            for _ in range(3000):
                sock.sendall(b"x")
                same(sock.recv(9), b"x")
            sock.sendall(b"x")
            same(armed.poll(_PATIENCE), [(sock.fileno(), select.EPOLLIN)])
            same(sock.recv(9), b"x")
        reap(pid)
