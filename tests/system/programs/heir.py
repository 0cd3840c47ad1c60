"""heir.py exec|passed PORT. A connection that came that way is made busy, and then its holder's id goes to WAY.pid."""

import os
import pathlib
import signal
import socket
import sys

WAY = sys.argv[1]


def work(fd):
    for _ in range(2000):
        os.write(fd, b"x")
        assert os.read(fd, 1) == b"x"
    pathlib.Path(f"{WAY}.pid").write_text(str(os.getpid()))


def connect():
    return socket.create_connection(("127.0.0.1", int(sys.argv[2])))


if len(sys.argv) > 3:
    work(int(sys.argv[3]))
    signal.pause()
elif WAY == "exec":
    connection = connect()
    connection.set_inheritable(True)
    os.execv(sys.executable, [sys.executable, *sys.argv, str(connection.fileno())])
else:
    ours, theirs = socket.socketpair()
    if os.fork():
        connection = connect()
        socket.send_fds(ours, [b"x"], [connection.fileno()])
        signal.pause()
    else:
        ours.close()
        work(socket.recv_fds(theirs, 1, 1)[1][0])
        theirs.recv(1)
