"""One end of a stream as a program of its own, for a container. Arguments: serve|talk ADDRESS PORT."""

import socket
import sys

from scenes import answer_all, chat

role, address = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
if role == "serve":
    answer_all(socket.create_server(address))
sock = socket.create_connection(address)
while not chat(sock):
    pass
print("off the kernel", flush=True)
while True:
    chat(sock)
