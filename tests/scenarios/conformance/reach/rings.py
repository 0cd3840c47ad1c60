"""An io_uring costs nothing until it is given a socket. Then it gets that socket's bytes."""

import ctypes
import mmap
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile

from harness import case, connected, echo, heat, interposed, pattern, read_exactly, same

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_POLL_ADD, _READ, _WRITE = 6, 22, 23
_BY_INDEX, _SQPOLL = 1, 2
_SIZE = 1000


def _call(*arguments):
    result = interposed.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    assert result >= 0, os.strerror(ctypes.get_errno())
    return result


class _RawRing:
    """Through syscall(), with one request at a time."""

    def __init__(self, flags=0):
        layout = ctypes.create_string_buffer(struct.pack("III", 0, 0, flags), 120)
        self.fd = _call(_SETUP, 1, layout)
        self.tail, self.head, self.results = (struct.unpack_from("I", layout, at)[0] for at in (44, 80, 100))
        self.queues, self.requests = mmap.mmap(self.fd, 4096), mmap.mmap(self.fd, 64, offset=0x10000000)
        self.count = 0

    def register(self, fd):
        _call(_REGISTER, self.fd, 2, struct.pack("i", fd), 1)

    def run(self, request):
        self.requests[:] = request
        self.count += 1
        memoryview(self.queues).cast("I")[self.tail // 4] = self.count
        _call(_ENTER, self.fd, 1, 1, 3, 0, 0)
        result = struct.unpack_from("i", self.queues, self.results + (self.count - 1) % 2 * 16 + 8)[0]
        memoryview(self.queues).cast("I")[self.head // 4] = self.count
        return result


class _LibraryRing:
    def __init__(self, flags=0):
        self.ring = ctypes.create_string_buffer(512)
        interposed.io_uring_get_sqe.restype = ctypes.c_void_p
        same(interposed.io_uring_queue_init(4, self.ring, flags), 0)

    def register(self, fd):
        same(interposed.io_uring_register_files(self.ring, struct.pack("i", fd), 1), 0)

    def run(self, request):
        ctypes.memmove(interposed.io_uring_get_sqe(self.ring), request, 64)
        same(interposed.io_uring_submit(self.ring), 1)
        done = ctypes.POINTER(ctypes.c_int)()
        same(interposed["__io_uring_get_cqe"](self.ring, ctypes.byref(done), 0, 1, None), 0)
        result = done[2]
        ctypes.POINTER(ctypes.c_uint).from_buffer(self.ring, 104)[0] += 1  # the completions' head
        return result


def _request(operation, fd, buffer=None, flags=0, events=0):
    address, length = (ctypes.addressof(buffer), len(buffer)) if buffer else (0, 0)
    return struct.pack("BBHiQQII32x", operation, flags, 0, fd, 0, address, length, events)


def _kinds(name):
    """liburing counts only if it is there from the start, so the case runs again with it."""
    if hasattr(interposed, "io_uring_get_sqe"):
        return _LibraryRing
    environment = dict(os.environ, LD_PRELOAD=os.environ.get("LD_PRELOAD", "") + " liburing.so.2")
    subprocess.run([sys.executable, *sys.argv[:-1], name], env=environment, check=True)
    return _RawRing


def _send_and_listen(sock):
    sock.sendall(pattern(_SIZE))
    same(read_exactly(sock, _SIZE), pattern(_SIZE))


def _returns_the_bytes(ring, sock, fd, flags=0):
    """They lie unread on the link at first, and the answer must follow what was written there."""
    buffer = ctypes.create_string_buffer(_SIZE)
    select.select([sock], [], [])
    same(ring.run(_request(_READ, fd, buffer, flags)), _SIZE)
    same(ring.run(_request(_WRITE, fd, buffer, flags)), _SIZE)


@case
def ring_that_works_on_files_leaves_streams_fast():
    ring = _kinds("ring_that_works_on_files_leaves_streams_fast")()
    with tempfile.TemporaryFile() as file, connected(echo) as sock:
        ring.register(file.fileno())
        written, read = ctypes.create_string_buffer(pattern(_SIZE), _SIZE), ctypes.create_string_buffer(_SIZE)
        for _ in range(10):
            same(ring.run(_request(_WRITE, file.fileno(), written)), _SIZE)
            same(ring.run(_request(_READ, 0, read, _BY_INDEX)), _SIZE)
        same(read.raw, written.raw)
        heat(sock)


@case
def ring_that_is_later_given_a_socket_gets_its_bytes():
    ring = _kinds("ring_that_is_later_given_a_socket_gets_its_bytes")()
    with connected(_send_and_listen) as sock:
        _returns_the_bytes(ring, sock, sock.fileno())


@case
def ring_with_a_registered_socket_gets_its_bytes():
    ring = _kinds("ring_with_a_registered_socket_gets_its_bytes")()
    with connected(_send_and_listen) as sock:
        ring.register(sock.fileno())
        _returns_the_bytes(ring, sock, 0, _BY_INDEX)


@case
def ring_with_a_kernel_thread_gets_a_sockets_bytes():
    kind = _kinds("ring_with_a_kernel_thread_gets_a_sockets_bytes")
    with connected(_send_and_listen) as sock:
        _returns_the_bytes(kind(_SQPOLL), sock, sock.fileno())


@case
def ring_under_another_number_gets_a_sockets_bytes():
    ring, other = _RawRing(), _RawRing()
    ring.fd = os.dup2(ring.fd, other.fd)
    with connected(_send_and_listen) as sock:
        _returns_the_bytes(ring, sock, sock.fileno())


@case
def ring_that_polls_an_epoll_set_is_woken():
    ring = _RawRing()
    with connected(_send_and_listen) as sock, select.epoll() as poller:
        poller.register(sock, select.EPOLLIN)
        assert ring.run(_request(_POLL_ADD, poller.fileno(), events=select.POLLIN)) & select.POLLIN
        sock.sendall(read_exactly(sock, _SIZE))


@case
def ring_gets_the_bytes_of_a_peer_that_was_stopped():
    def peer(sock):
        sock.sendall(pattern(_SIZE))
        os.kill(os.getpid(), signal.SIGSTOP)
        same(read_exactly(sock, _SIZE), pattern(_SIZE))

    ring = _RawRing()
    with connected(peer) as sock:
        os.waitpid(sock.peer_pid, os.WUNTRACED)
        waker = subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -CONT {sock.peer_pid}"])
        _returns_the_bytes(ring, sock, sock.fileno())
        waker.wait()


@case
def closed_ring_leaves_no_mapping():
    os.close(_call(_SETUP, 1, ctypes.create_string_buffer(120)))
    with open("/proc/self/maps") as maps:
        assert "io_uring" not in maps.read()
