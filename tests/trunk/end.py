"""Usage: end.py listen|connect ADDRESS PORT. One end of eight streams, for two ends that run different libraries.

The streams leave the kernel, carry bytes both ways, and are shut down with bytes unread, which hands them back.
"""

import socket
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[1] / "conformance"))
from harness import accept, dial, echo, heat, kernel_bytes, pattern, read_exactly, read_to_end, same  # noqa: E402

COUNT, LENGTH, ROUNDS = 8, 30_001, 40
listens, address = sys.argv[1] == "listen", (sys.argv[2], int(sys.argv[3]))

if listens:
    with socket.create_server(address) as listener:
        socks = [accept(listener) for _ in range(COUNT)]
else:
    socks = [dial(address) for _ in range(COUNT)]
for sock in socks:
    (heat if listens else echo)(sock)


def piece(number, turn, of_listener):
    return pattern(LENGTH, turn * LENGTH + 2 * number + of_listener)


def send(turn):
    for number, sock in enumerate(socks):
        sock.sendall(piece(number, turn, listens))


before = list(map(kernel_bytes, socks))
for turn in range(ROUNDS):
    # The peer cannot shut down until it has had this turn's bytes.
    same(list(map(kernel_bytes, socks)), before)
    send(turn)
    for number, sock in enumerate(socks):
        same(read_exactly(sock, LENGTH), piece(number, turn, not listens))
send(ROUNDS)
for sock in socks:
    sock.shutdown(socket.SHUT_WR)
for number, sock in enumerate(socks):
    same(read_to_end(sock), piece(number, ROUNDS, not listens))
print("done")
