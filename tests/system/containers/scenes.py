"""What the cases of this folder are made of: echo servers in pods, and clients that know who answered."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time

import pods
from harness import HEAT_SECONDS, _getsockopt, kernel_bytes, read_exactly, reason_of, same, spawn

SERVER, SERVICE = "10.0.0.1", "10.9.9.9"
FOLDER = os.environ.get("FABSOCK_MEET")
TCP_SAVE_SYN, TCP_SAVED_SYN = 27, 28


def stop(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def listen(pod="SERVER", address=SERVER, port=0):
    pods.enter(pod)
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=512)


def answer(sock, mark):
    """Echoes messages of 64 bytes, with its mark in the first. To a question, it gives its own reason."""
    with contextlib.suppress(AssertionError, OSError):
        while True:
            message = read_exactly(sock, 64)
            sock.sendall(reason_of(sock).encode().ljust(64) if message[:1] == b"?" else mark + message[1:])


def answer_all(listener, mark=b"S"):
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0], mark)).start()


def serve(pod="SERVER", address=SERVER, port=0, mark=b"S"):
    """Returns the server's port and its process id."""
    with listen(pod, address, port) as listener:
        return listener.getsockname()[1], spawn(answer_all, listener, mark)


def dial(port, address=SERVICE, pod="CLIENT"):
    pods.enter(pod)
    return socket.create_connection((address, port))


def chat(sock, mark=b"S", rounds=100):
    """Returns whether the kernel carried none of it."""
    before = kernel_bytes(sock)
    for number in range(rounds):
        message = b"%64d" % number
        sock.sendall(message)
        same(read_exactly(sock, 64), mark + message[1:])
    return kernel_bytes(sock) == before


def until(condition, what):
    deadline = time.monotonic() + HEAT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"never: {what}"
        time.sleep(0.002)


def becomes_fast(sock, mark=b"S"):
    until(lambda: chat(sock, mark), "off the kernel")
    same(sock.getsockopt(0xFAB5, 1), 1)  # shm


def servers_reason(sock):
    sock.sendall(b"?" * 64)
    return read_exactly(sock, 64).decode().strip()


def stays_slow(sock, ours, theirs=None, mark=b"S"):
    """Chats over the kernel until the ends give these reasons."""

    def explained():
        assert not chat(sock, mark), "it left the kernel"
        return ours in (None, reason_of(sock)) and (not theirs or servers_reason(sock) == theirs)

    until(explained, f"{ours} and {theirs}")


def names():
    return sorted(os.listdir(FOLDER))


def waiting_name(sock, mark=b"S"):
    """Keeps the server busy until it waits in the folder; the client must be one that does not come."""
    until(lambda: chat(sock, mark) or any("." in name for name in names()), "a name in the folder")
    return next(name for name in names() if "." in name)


def keep_off(sock):
    """Pins this end to the kernel, with an option that no link honours."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2)
    return sock


def set_kernel(pod, name, value):
    pods.enter(pod, as_user=False)
    with open(f"/proc/sys/net/{name}", "w") as file:
        file.write(str(value))


def in_kernel(sock, level, name):
    """An option's value, asked past the library."""
    value, size = ctypes.c_int(), ctypes.c_uint(4)
    same(_getsockopt(sock.fileno(), level, name, ctypes.byref(value), ctypes.byref(size)), 0)
    return value.value
