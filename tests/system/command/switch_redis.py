"""Switches a Redis off and on while several connections check every reply, and watches the kernel's counters."""

import itertools
import socket
import subprocess
import threading
import time

CONNECTIONS, DEPTH, VALUE_SIZE = 4, 8, 3000


class Load(threading.Thread):
    def __init__(self, address, number):
        super().__init__(daemon=True)
        self.sock = socket.create_connection(address)
        self.key = b"counter%d" % number
        self.rounds = 0

    def run(self):
        for first in itertools.count(1, DEPTH):
            requests, replies = b"", b""
            for count in range(first, first + DEPTH):
                value = (b"%d," % count * VALUE_SIZE)[:VALUE_SIZE]
                requests += b"INCR %s\r\nECHO %s\r\n" % (self.key, value)
                replies += b":%d\r\n$%d\r\n%s\r\n" % (count, VALUE_SIZE, value)
            self.sock.sendall(requests)
            assert self.sock.recv(len(replies), socket.MSG_WAITALL) == replies
            self.rounds += 1


def growth(loads, kernel_bytes):
    """What the kernel carries for each connection during at least one whole round."""
    before = [kernel_bytes(load.sock) for load in loads]
    for load, rounds in [(load, load.rounds) for load in loads]:
        while load.rounds < rounds + 2:
            assert load.is_alive()
            time.sleep(0.001)
    return [kernel_bytes(load.sock) - bytes_before for load, bytes_before in zip(loads, before)]


def cycle(fabsock, pid, times, address, kernel_bytes):
    loads = [Load(address, number) for number in range(CONNECTIONS)]
    for load in loads:
        load.start()
    for _ in range(times):
        while any(growth(loads, kernel_bytes)):
            continue
        subprocess.run([fabsock, "off", str(pid)], check=True)
        assert min(growth(loads, kernel_bytes)) >= 2 * DEPTH * VALUE_SIZE
        subprocess.run([fabsock, "on", str(pid)], check=True)
    print("checked", sum(load.rounds for load in loads) * 2 * DEPTH, "replies")
