"""identity.py server|client CODE: an echo server, or its client, which runs the code and then waits to be examined.

identity.py find PID KEY-FILE: prints how many copies of the key the process has, and how many a core dump would hold.
"""

import os
import signal
import socket
import sys
import threading

NOBODY = 65534
ADDRESS = "192.0.2.1", 5000


def talk():
    """Keeps a new stream busy until the test has seen enough of it, which it says by SIGUSR1."""
    sock = socket.create_connection(ADDRESS)
    while not signal.sigtimedwait([signal.SIGUSR1], 0.001):
        for _ in range(20):
            sock.sendall(b"x")
            assert sock.recv(1) == b"x"
    streams.append(sock)


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def go_on_in_child():
    if os.fork():
        os.wait()
        sys.exit()


def mark(name):
    print(name, os.getpid(), flush=True)


def echo(sock):
    while data := sock.recv(4096):
        sock.sendall(data)


def find(pid, key_file):
    with open(key_file) as file:
        text = file.read().split()[1]
    forms = [half for form in (text.encode(), bytes.fromhex(text)) for half in (form[:16], form[-16:])]
    copies = dumped = 0
    with open(f"/proc/{pid}/smaps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for words in map(str.split, maps.readlines()):
            if not words[0].endswith(":"):
                start, end = (int(word, 16) for word in words[0].split("-"))
            elif words[0] == "VmFlags:" and "wr" in words:
                try:
                    count = max(map(os.pread(memory.fileno(), end - start, start).count, forms))
                except OSError:  # it has been unmapped since
                    continue
                copies += count
                dumped += 0 if "dd" in words else count
    print(copies, dumped)


streams = []
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
if sys.argv[1] == "find":
    find(*sys.argv[2:])
elif sys.argv[1] == "server":
    listener = socket.create_server(ADDRESS)
    while True:
        threading.Thread(target=echo, args=[listener.accept()[0]]).start()
else:
    exec(sys.argv[2])
    signal.pause()
