"""Things that a program can do to its connection or to itself, each of which keeps a stream on kernel TCP."""

import ctypes
import os
import resource
import select
import socket
import struct
import threading

libc = ctypes.CDLL(None, use_errno=True)
libc.fdopen.restype = ctypes.c_void_p
libc.dlmopen.restype = ctypes.c_void_p
kept = []


def ignore_packets(sock):
    sock.setsockopt(socket.IPPROTO_IP, 21, 254)  # IP_MINTTL


def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    try:
        while True:
            os.dup(1)
    except OSError:
        pass


def forbid_threads():
    if os.getuid() == 0:
        os.setuid(65534)
    # From outside, or the interposer would start its thread while it still may.
    in_child(lambda: resource.prlimit(os.getppid(), resource.RLIMIT_NPROC, (0, 0)))


def open_namespace():
    assert libc.dlmopen(ctypes.c_long(-1), b"libm.so.6", os.RTLD_NOW)


def install_seccomp_filter():
    allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", 1, ctypes.addressof(allow_all)), 0, 0) == 0


def in_child(function):
    if not (pid := os.fork()):
        function()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def spawn_heir(sock):
    sock.set_inheritable(True)
    # Without the library, it cannot say that it has let go.
    os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)


def pass_on(sock):
    kept.extend(socket.socketpair())
    socket.send_fds(kept[-1], [b"!"], [sock.fileno()])


def start_aio(sock):
    kept.append(request := ctypes.create_string_buffer(struct.pack("i", sock.fileno()), 256))
    assert libc.aio_write(request) == 0


def nest_epoll(sock):
    kept.extend([inner := select.epoll(), outer := select.epoll()])
    inner.register(sock, select.EPOLLIN)
    outer.register(inner, select.EPOLLIN | select.EPOLLET)


def fill(sock):
    sock.setblocking(False)
    while True:
        select.select([], [sock], [])
        sock.send(bytes(65536))


def scribble_on_rings():
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            if fields[-2:-1] == ["/memfd:fabsock-rings"]:
                ctypes.memset(int(fields[0].split("-")[0], 16), 0x0F, 4096)


def answer_as_a_later_version(sock):
    """For a server without the library: takes the stream's rendezvous, and speaks version 99 there."""

    def answer():
        while True:
            kept.append(door.accept()[0])
            kept[-1].send(bytes([99]).ljust(160, b"\0"))

    ends = (f"{'ffff':0>24}7f000001{port:04x}" for _, port in (sock.getpeername(), sock.getsockname()))
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind("\0fabsock/" + "".join(ends))
    door.listen()
    threading.Thread(target=answer, daemon=True).start()


def crowd(sock, heat, count):
    """Children come one by one with a fast stream each, which they keep. Then each of them adds a second."""

    def add_stream():
        kept.append(socket.create_connection(sock.getpeername()))
        heat(kept[-1])

    children = []
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not os.fork():
            while theirs.recv(1):
                add_stream()
                theirs.send(b".")
            os._exit(0)
        theirs.close()
        children.append(ours)
    for child in children * 2:
        child.send(b".")
        assert child.recv(1)
