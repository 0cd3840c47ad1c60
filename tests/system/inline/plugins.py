"""What a client of tests/system/command/peer.py does with the libraries that inline.bats builds."""

import ctypes
import os
import select
import socket
import struct

from __main__ import MESSAGE, exchange, heat, kernel_bytes

libc = ctypes.CDLL(None)


def load(name="./calls.so"):
    function = ctypes.CDLL(name).call
    return lambda *values: function(*(ctypes.c_long(v) if isinstance(v, int) else v for v in (*values, 0, 0, 0, 0)[:5]))


def is_fast(sock):
    before = kernel_bytes(sock)
    exchange(sock, 10)
    return kernel_bytes(sock) == before


def stays_on_kernel(sock):
    """It is busy several times over, and the kernel counts every byte."""
    before = kernel_bytes(sock)
    exchange(sock, 2000)
    assert kernel_bytes(sock) - before >= (2 * 2000 - 1) * len(MESSAGE)


def write_between(sock, write_b):
    heat(sock)
    os.environ["GREETED_FD"] = str(sock.fileno())
    sock.send(b"A")
    write_b()
    sock.send(b"C")
    assert sock.recv(3, socket.MSG_WAITALL) == b"ABC"
    stays_on_kernel(sock)


def close_and_reuse(sock):
    heat(sock)
    fd = sock.detach()
    assert load()(fd) == 0
    while os.open("file", os.O_WRONLY | os.O_CREAT) < fd:
        pass
    os.write(fd, b"for the file")
    assert open("file", "rb").read() == b"for the file"


def wait_inline(sock, hot):
    """The set is libc's, and shows the socket and nothing else."""
    poller, events = select.epoll(), ctypes.create_string_buffer(128)
    poller.register(sock, select.EPOLLIN)

    def converse(wait, count):
        for _ in range(count):
            sock.send(b"x")
            wait()
            assert sock.recv(1) == b"x"

    def wait():
        assert epoll_pwait(poller.fileno(), events, 8, 30000) == 1
        assert struct.unpack_from("i", events, 4 if os.uname().machine == "x86_64" else 8) == (sock.fileno(),)

    if hot:
        heat(sock)
        converse(poller.poll, 100)
    epoll_pwait = load()
    converse(wait, 2000)
    assert open(f"/proc/self/fdinfo/{poller.fileno()}").read().count("tfd:") == 1


def protect_code(name, protection):
    ctypes.CDLL(name)
    for fields in map(str.split, open("/proc/self/maps").readlines()):
        if fields[-1] == os.path.realpath(name) and "x" in fields[1]:
            start, end = (int(address, 16) for address in fields[0].split("-"))
            assert libc.mprotect(ctypes.c_long(start), ctypes.c_long(end - start), protection) == 0


def code_in_memory(name):
    """Kilobytes of the library's code that this process has mapped in. A scan maps all of it."""
    lines = open("/proc/self/smaps").readlines()
    start = next(i for i, line in enumerate(lines) if name in line and " r-xp " in line)
    return int(next(line for line in lines[start:] if line.startswith("Rss:")).split()[1])


def scans_in_child(address, name):
    """Whether a child reads the library's code as it makes a stream fast."""
    if not (pid := os.fork()):
        heat(socket.create_connection(address))
        os._exit(10 + (code_in_memory(name) >= 4096))
    return {10: False, 11: True}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]
