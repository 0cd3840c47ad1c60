"""What real programs do besides reading and writing: plugins, options, counters, the environment."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import tempfile
import termios
import time

from harness import (
    Cue,
    accept,
    case,
    connected,
    dial,
    echo,
    echo_to_end,
    heat,
    interposed,
    listen,
    pattern,
    raises,
    read_exactly,
    read_to_end,
    reap,
    same,
    spawn,
)


def _compile(source, *flags):
    """A shared object made from C text, as a descriptor path that needs no cleaning up."""
    with tempfile.TemporaryDirectory() as folder:
        plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = ["cc", "-O1", "-shared", "-fPIC", *flags, "-xc", "-", "-o", f"{folder}/out"]
        subprocess.run(command, input=source.encode(), env=plain, check=True)
        return f"/proc/self/fd/{os.open(f'{folder}/out', os.O_RDONLY)}"


def _count(sock, request):
    return struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0]


def _info(sock, layout, offset):
    return struct.unpack_from(layout, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), offset)[0]


def _limit_reads(sock, seconds=2):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def _fill(sock):
    sent = 0
    with contextlib.suppress(BlockingIOError):
        while sent < 64 << 20:
            sent += sock.send(pattern(1024, sent), socket.MSG_DONTWAIT)
    return sent


def _deep_plugin():
    source = """#include <unistd.h>
        long put(int fd, void *data, long size) { return write(fd, data, size); }
        long get(int fd, void *data, long size) { return read(fd, data, size); }
        int drop(int fd) { return close(fd); }"""
    return ctypes.CDLL(_compile(source), os.RTLD_DEEPBIND | os.RTLD_NOW, use_errno=True)


@case
def deepbind_plugin_reads_the_stream():
    """A plugin loaded with RTLD_DEEPBIND reads the reply on a stream that its host made busy."""
    plugin, reply = _deep_plugin(), ctypes.create_string_buffer(5)
    with connected(echo_to_end) as sock:
        _limit_reads(sock)
        sock.sendall(b"hello")
        same((plugin.get(sock.fileno(), reply, 5), reply.raw), (5, b"hello"))


@case
def deepbind_plugin_closes_and_a_file_takes_the_number():
    """After an RTLD_DEEPBIND plugin closes a stream, writes to a file with its number reach the file, not the peer."""
    plugin = _deep_plugin()
    with tempfile.TemporaryDirectory() as folder:
        with connected(lambda s: same(read_to_end(s), b"")) as sock:
            fd = sock.detach()
            same(plugin.drop(fd), 0)
            while (file := os.open(f"{folder}/file", os.O_WRONLY | os.O_CREAT)) < fd:
                pass
            same(os.write(file, b"for the file"), 12)
            os.close(file)
        same(open(f"{folder}/file", "rb").read(), b"for the file")


@case
def tcp_info_shows_a_busy_stream_as_active():
    """tcpi_last_data_recv stays small, and tcpi_bytes_received grows, while data keeps arriving."""
    with connected(echo_to_end) as sock:
        before, total, deadline = _info(sock, "Q", 128), 0, time.monotonic() + 1
        while time.monotonic() < deadline:
            sock.sendall(b"x")
            total += len(read_exactly(sock, 1))
            time.sleep(0.002)
        idle, counted = _info(sock, "I", 52), _info(sock, "Q", 128) - before
        assert idle < 500 and counted == total, f"idle for {idle} ms; {counted} of {total} bytes counted"


@case
def send_queue_shows_a_backlog():
    """When a write gives EAGAIN because the peer is not reading, SIOCOUTQ is above 0."""
    go = Cue()
    with connected(lambda s: (go.wait(), read_to_end(s))) as sock:
        sent = _fill(sock)
        queued = _count(sock, termios.TIOCOUTQ)
        go.give()
    assert queued > 0, f"EAGAIN after {sent} bytes, with SIOCOUTQ at 0"


def _with_small_buffers(peer):
    listener = listen()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)

    def child():
        s = socket.socket(listener.family)
        s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        s.connect(listener.getsockname())
        echo(s)
        peer(s)

    pid = spawn(child)
    sock = accept(listener)
    heat(sock)
    return sock, pid


@case
def small_buffers_bound_the_bytes_in_flight():
    """With 4 KiB socket buffers and a peer that does not read, a writer meets EAGAIN within 64 KiB."""
    go = Cue()
    sock, pid = _with_small_buffers(lambda s: (go.wait(), read_to_end(s)))
    sent = _fill(sock)
    go.give()
    sock.close()
    reap(pid)
    assert sent < 64 << 10, f"{sent} bytes were taken"


@case
def user_timeout_ends_a_stream_whose_peer_never_reads():
    """TCP_USER_TIMEOUT raises ETIMEDOUT when bytes have waited that long for the peer's closed window."""
    go = Cue()
    sock, pid = _with_small_buffers(lambda s: go.wait())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 500)
    sock.sendall(pattern(100_000))
    _limit_reads(sock, 4)
    try:
        with raises(TimeoutError):
            sock.recv(1)
    finally:
        go.give()
    reap(pid)


def _busy_with(option):
    with connected(echo_to_end, while_cold=lambda sock: sock.setsockopt(*option)) as sock:
        sock.sendall(b"x")
        same(sock.recv(1), b"x")


@case
def tcp_inq_stream_is_fast():
    """A stream with TCP_INQ, which gRPC sets on every connection, leaves the kernel."""
    _busy_with((socket.IPPROTO_TCP, 36, 1))


def _ping_pong(prepare):
    """Both ends call prepare() while cold; the stream must then work, on whatever path."""
    with listen() as listener:
        pid = spawn(lambda: (prepare(), echo_to_end(dial(listener.getsockname()))))
        with accept(listener) as sock:
            prepare()
            deadline, i = time.monotonic() + 1.5, 0
            while time.monotonic() < deadline:
                sock.sendall(pattern(64, i := i + 1))
                same(read_exactly(sock, 64), pattern(64, i))
        reap(pid)


@case
def small_default_thread_stack():
    """A busy stream works in a program that has made 16 KiB the default size of thread stacks."""

    def prepare():
        attributes = ctypes.create_string_buffer(128)
        interposed.pthread_attr_init(attributes)
        same(interposed.pthread_attr_setstacksize(attributes, ctypes.c_size_t(16384)), 0)
        same(interposed.pthread_setattr_default_np(attributes), 0)

    _ping_pong(prepare)


@case
def setenv_while_the_stream_becomes_busy():
    """A one-thread program that adds environment variables between writes keeps exactly those that it set."""
    interposed.getenv.restype = ctypes.c_char_p

    def variables():
        entries, count = ctypes.POINTER(ctypes.c_char_p).in_dll(interposed, "environ"), 0
        while entries[count]:
            count += 1
        return sorted(entries[:count])

    with listen() as listener:
        pid = spawn(lambda: echo_to_end(dial(listener.getsockname())))
        with accept(listener) as sock:
            wanted = variables()
            for i in range(400):
                for _ in range(20):
                    sock.sendall(b"x")
                    same(sock.recv(1), b"x")
                time.sleep(0.003)
                interposed.setenv(b"STEP_%d" % i, b"1", 1)
                wanted.append(b"STEP_%d=1" % i)
            got = variables()
            assert got == sorted(wanted), f"{len(got)} variables for {len(wanted)}; {len(set(got) ^ set(wanted))} differ"
        reap(pid)
