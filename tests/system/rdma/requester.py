#!/usr/bin/env python3
"""Usage: requester.py MODE ADDRESS PORT [COUNT [TOS]], under the preload. A wrong byte ends it with an error.

serve  echoes on any number of streams.
ask    keeps COUNT streams busy. Once a second it prints the requests so far, the bytes that the streams' kernel
       connections have carried, and the streams' paths and reasons.
visit  makes COUNT streams, one after another. It prints where each went, and the seconds until it left the kernel.
"""

import itertools
import select
import socket
import sys
import time
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[2] / "scenarios/conformance"))
import harness  # noqa: E402

PATHS = ("kernel", "shm", "hardware", "sockets", "rxd", "ofi")
LENGTHS = (64, 1, 300, 64, 9001, 64, 1500)
DATA = harness.pattern(1 << 20)


class Stream:
    def __init__(self, address, number, tos=0):
        while not (sock := try_to_dial(address)):
            time.sleep(0.5)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
        self.sock = sock
        self.offset = number * 2003  # so that one stream's bytes show in another
        self.asked = b""

    def ask(self, length):
        start = self.offset % (len(DATA) - length)
        self.asked = DATA[start : start + length]
        self.offset += length
        self.sock.sendall(self.asked)

    def expect(self):
        harness.same(harness.read_exactly(self.sock, len(self.asked)), self.asked)

    def path(self):
        return PATHS[self.sock.getsockopt(0xFAB5, 1)]


def try_to_dial(address):
    """The server's guest may still be starting."""
    try:
        return harness.dial(address)
    except OSError:
        return None


def exchange(streams, length):
    for stream in streams:
        stream.ask(length)
    for stream in streams:
        stream.expect()


def serve(address):
    with socket.create_server(address) as listener, select.epoll() as waiter:
        socks = {}
        waiter.register(listener, select.EPOLLIN)
        while True:
            for fd, _ in waiter.poll():
                if fd == listener.fileno():
                    sock = harness.accept(listener)
                    socks[sock.fileno()] = sock
                    waiter.register(sock, select.EPOLLIN)
                elif data := socks[fd].recv(1 << 16):
                    socks[fd].sendall(data)
                else:
                    socks.pop(fd).close()


def ask(address, count, tos=0):
    streams = [Stream(address, number, tos) for number in range(count)]
    due = 0
    for rounds, length in enumerate(itertools.cycle(LENGTHS), 1):
        exchange(streams, length)
        time.sleep(0.01)  # an emulated guest is slow only while it computes
        if time.monotonic() >= due:
            due = time.monotonic() + 1
            print(
                rounds * count,
                sum(harness.kernel_bytes(stream.sock) for stream in streams),
                ",".join(sorted({stream.path() for stream in streams})),
                ",".join(sorted({harness.reason_of(stream.sock) for stream in streams})),
                flush=True,
            )


def visit(address, count):
    for number in range(count):
        stream = Stream(address, number)
        began = time.monotonic()
        while (path := stream.path()) == "kernel":
            exchange([stream], 64)
        print(path, int(time.monotonic() - began), flush=True)
        stream.sock.close()
    print("done", flush=True)


if __name__ == "__main__":
    mode, host, port, *numbers = sys.argv[1:]
    {"serve": serve, "ask": ask, "visit": visit}[mode]((host, int(port)), *map(int, numbers))
