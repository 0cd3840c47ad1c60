"""peer.py server|forker|client PORT [CODE]: an echo server, or its client. Each runs the code on its connection, `sock`."""

import ctypes
import mmap
import os
import signal
import socket
import struct
import sys
import threading
import time

MESSAGE = bytes(range(250)) * 4

# getsockopt as a bare system call: every way into libc leads to the interposer.
GETSOCKOPT = {
    "x86_64": "b837000000 4989ca 0f05 c3",  # mov eax, 55; mov r10, rcx; syscall; ret
    "aarch64": "281a80d2 010000d4 c0035fd6",  # mov x8, 209; svc 0; ret
}
text = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
text.write(bytes.fromhex(GETSOCKOPT[os.uname().machine]))
kernel_getsockopt = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(text)))


def kernel_bytes(sock):
    info, size = ctypes.create_string_buffer(256), ctypes.c_uint(256)
    kernel_getsockopt(sock.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return sum(struct.unpack_from("QQ", info, 120))


def exchange(sock, count):
    for _ in range(count):
        sock.sendall(MESSAGE)
        assert sock.recv(len(MESSAGE), socket.MSG_WAITALL) == MESSAGE


def heat(sock):
    """Returns once the kernel's counters stand still."""
    before = None
    while before != (before := kernel_bytes(sock)):
        exchange(sock, 100)


def time_unread(sock):
    """How long an answer lies on a new link before the kernel gets it. The server answers question marks only."""
    before = None
    while before != (before := kernel_bytes(sock)):
        for _ in range(100):
            sock.sendall(b".")
        time.sleep(0.05)
    began = time.monotonic()
    sock.sendall(b"?")
    while kernel_bytes(sock) == before:
        time.sleep(0.01)
    assert sock.recv(1) == b"x"
    return time.monotonic() - began


def chatter(sock):
    print("holding", flush=True)
    while True:
        exchange(sock, 100)
        time.sleep(0.02)


def hold():
    print("holding", flush=True)
    time.sleep(600)


def act(sock):
    exec("".join(sys.argv[3:]), {**globals(), "sock": sock})


def echo(sock):
    with sock:
        act(sock)
        while data := sock.recv(65536):
            if data == b"die":
                print("killing", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            sock.sendall(data)


sys.dont_write_bytecode = True
address = os.environ.get("PEER_ADDRESS", "127.0.0.1"), int(sys.argv[2])
if sys.argv[1] == "server":
    listener = socket.create_server(address)
    while True:
        threading.Thread(target=echo, args=[listener.accept()[0]], daemon=True).start()
elif sys.argv[1] == "forker":
    listener = socket.create_server(address)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as accepted:
            if not os.fork():
                echo(accepted)
                os._exit(0)
else:
    connection = socket.create_connection(address)
    act(connection)
