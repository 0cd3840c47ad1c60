"""Something happens to a busy stream while another thread or process is using it."""

import ctypes
import os
import select
import signal
import socket
import struct
import threading
import time

from harness import (
    Cue,
    case,
    connected,
    die,
    echo,
    interposed,
    pattern,
    raises,
    read_exactly,
    read_to_end,
    reap,
    same,
    spawn,
    stop,
)


def failed_exec():
    same(interposed.execv(b"/no/such/program", (ctypes.c_char_p * 2)(b"x", None)), -1)


def read_during(event, sock, then=lambda: None):
    """A thread takes ONE 0.1 s into the event; the peer, stopped until the event is over, then sends TWO."""
    got = []
    reader = threading.Thread(target=lambda: (time.sleep(0.1), got.append(read_exactly(sock, 3))))

    def check():
        reader.join()
        os.kill(sock.peer_pid, signal.SIGCONT)
        time.sleep(0.2)
        then()
        same(got + [read_exactly(sock, 3)], [b"ONE", b"TWO"])

    reader.start()
    event(check)


def one_then_two(sent, again):
    def peer(sock):
        sock.sendall(b"ONE")
        sent.give()
        again.wait()
        sock.sendall(b"TWO")

    return peer


@case
def exit_doubles_no_bytes_for_other_threads():
    """The check runs in an exit handler that was registered before the stream grew busy."""
    sent, again, checks = Cue(), Cue(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)
    def handler(status, argument):
        try:
            checks[0]()
        except BaseException as error:
            os.write(2, f"{error!r}\n".encode())
            os._exit(1)
        os._exit(0)

    interposed.on_exit(handler, None)
    with connected(one_then_two(sent, again)) as sock:
        sent.wait()
        stop(sock.peer_pid)
        read_during(lambda check: (checks.append(check), interposed.exit(2)), sock, again.give)


@case
def failed_exec_doubles_no_bytes():
    sent, again = Cue(), Cue()
    with connected(one_then_two(sent, again)) as sock:
        sent.wait()
        stop(sock.peer_pid)
        read_during(lambda check: (failed_exec(), check()), sock, again.give)


def cut_off_a_writer(cut):
    """Whatever arrives must be a beginning of what was written."""
    for _ in range(10):
        def peer(sock):
            data = bytearray()
            while part := sock.recv(500):
                data += part
                time.sleep(0.0002)
            same(bytes(data), pattern(len(data)))

        with connected(peer) as sock:
            fd, data, begun = sock.fileno(), pattern(200000), threading.Event()

            def write():
                for at in range(0, len(data), 20):
                    if at == 20000:
                        begun.set()
                    if interposed.send(fd, data[at : at + 20], 20, socket.MSG_NOSIGNAL) != 20:
                        return

            writer = threading.Thread(target=write)
            writer.start()
            begun.wait()
            cut(sock)
            writer.join()


@case
def dup2_over_a_socket_that_a_thread_writes():
    """The usual way to close a socket under another thread without freeing its number."""
    null = os.open("/dev/null", os.O_RDONLY)
    cut_off_a_writer(lambda sock: interposed.dup2(null, sock.fileno()))


def heir_waits_in_inherited_set(leave):
    go, left = Cue(), Cue()

    def peer(sock):
        go.wait()
        sock.sendall(b"x")
        time.sleep(3)

    watcher = select.epoll()
    with connected(peer, while_cold=lambda sock: watcher.register(sock, select.EPOLLIN)) as sock:
        fd = sock.fileno()

        def heir():
            left.wait()
            go.give()
            same(watcher.poll(2), [(fd, select.EPOLLIN)])

        pid = spawn(heir)
        leave(sock, watcher)
        left.give()
        reap(pid)


@case
def epoll_heir_after_parent_closes_the_socket():
    heir_waits_in_inherited_set(lambda sock, watcher: sock.close())


@case
def nested_epoll_sees_a_killed_peers_last_bytes():
    def peer(sock):
        sock.sendall(b"last")
        die()

    with connected(peer, status=-signal.SIGKILL) as sock:
        inner = select.epoll()
        inner.register(sock, select.EPOLLIN)
        time.sleep(0.5)
        same(select.select([inner], [], [], 2)[0], [inner])


@case
def signal_at_a_hand_back_interrupts_read():
    done, me = Cue(), os.getpid()

    def peer(sock):
        time.sleep(0.3)
        os.kill(me, signal.SIGSTOP)  # only to make the two events coincide every time
        time.sleep(0.1)
        interposed.fdopen(os.dup(sock.fileno()), b"r")
        interposed.tgkill(me, me, signal.SIGUSR1)
        os.kill(me, signal.SIGCONT)
        if not select.select([done.reader], [], [], 2)[0]:
            sock.sendall(b"!")

    signal.signal(signal.SIGUSR1, lambda *_: None)
    with connected(peer) as sock:
        result = interposed.read(sock.fileno(), ctypes.create_string_buffer(1), 1)
        done.give()
        same((result, ctypes.get_errno()), (-1, 4))


@case
def receive_timeout_runs_on_across_a_hand_back():
    def peer(sock):
        time.sleep(1.8)
        interposed.fdopen(os.dup(sock.fileno()), b"r")
        time.sleep(3)

    with connected(peer) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 2, 0))
        began = time.monotonic()
        with raises(BlockingIOError):
            sock.recv(1)
        assert time.monotonic() - began < 3, f"2 s became {time.monotonic() - began:.1f} s"


def unix_pair(kind):
    listener, client = socket.socket(socket.AF_UNIX, kind), socket.socket(socket.AF_UNIX, kind)
    listener.bind("")
    listener.listen()
    client.connect(listener.getsockname())
    return client, listener.accept()[0]


@case
def accepted_unix_socket_keeps_rights_in_a_long_receive():
    client, server = unix_pair(socket.SOCK_STREAM)
    socket.send_fds(client, [b"x"], [0])
    client.close()
    same(len(server.recvmsg(1 << 20, 64, socket.MSG_WAITALL)[1]), 1)


@case
def fork_during_a_first_use_loses_no_user():
    """The child's first write waits for the parent, while another of its threads forks."""
    me, first, second, got = os.getpid(), Cue(), Cue(), Cue()

    def peer(sock):
        same(read_exactly(sock, 1), b"1")
        echo(sock)
        sock.settimeout(2)
        same(read_exactly(sock, 1), b"2")
        got.give()

    with connected(peer) as sock:
        def child():
            os.kill(me, signal.SIGSTOP)
            time.sleep(0.1)
            writer = threading.Thread(target=sock.sendall, args=(b"1",))
            writer.start()
            time.sleep(0.1)
            reap(spawn(lambda: None))
            os.kill(me, signal.SIGCONT)
            writer.join()
            first.give()
            second.wait()
            sock.sendall(b"2")

        pid = spawn(child)
        first.wait()
        for until in [time.monotonic() + 1]:
            while time.monotonic() < until:
                sock.sendall(b"h" * 64)
                read_exactly(sock, 64)
        sock.sendall(b"e" * 64)
        read_exactly(sock, 64)
        second.give()
        reap(pid)
        select.select([got.reader], [], [], 3)


@case
def heir_in_a_new_pid_namespace():
    """Needs root, or a user namespace."""
    def peer(sock):
        same(read_to_end(sock), b"heir")

    with connected(peer) as sock:
        clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
        pid = ctypes.PyDLL(None).syscall(clone, ctypes.c_long(0x20000000 | signal.SIGCHLD), None, None, None, None)
        if pid == 0:
            os._exit(interposed.send(sock.fileno(), b"heir", 4, socket.MSG_NOSIGNAL) != 4)
        reap(pid)


@case
def socket_put_under_an_open_file():
    def peer(sock):
        sock.settimeout(2)
        same(read_exactly(sock, 6), b"ONETWO")

    with connected(peer) as sock:
        interposed.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(interposed.fopen(b"/dev/null", b"w"))
        os.dup2(sock.fileno(), interposed.fileno(file))
        interposed.fputs(b"ONE", file)
        interposed.fflush(file)
        sock.sendall(b"TWO")
        time.sleep(0.3)
        interposed.fclose(file)


@case
def epoll_keeps_a_duplicate_that_is_closed_while_the_peer_is_stopped():
    def peer(sock):
        sock.sendall(b"!")
        os.kill(os.getpid(), signal.SIGSTOP)
        same(sock.recv(1), b"")

    with connected(peer) as sock, select.epoll() as ready:
        copy = os.dup(sock.fileno())
        ready.register(copy, select.EPOLLIN)
        os.waitpid(sock.peer_pid, os.WUNTRACED)
        os.close(copy)
        os.kill(sock.peer_pid, signal.SIGCONT)
        same(ready.poll(5), [(copy, select.EPOLLIN)])
        same(sock.recv(1), b"!")
