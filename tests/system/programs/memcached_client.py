"""Four threads each store and fetch 2,500 values of 4 KiB."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor


def client(number):
    total = 0
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock, sock.makefile("rb") as replies:
        for _ in range(2500):
            value = os.urandom(4096)
            sock.sendall(b"set key%d 0 0 4096\r\n%b\r\nget key%d\r\n" % (number, value, number))
            wanted = b"STORED\r\nVALUE key%d 0 4096\r\n%b\r\nEND\r\n" % (number, value)
            assert replies.read(len(wanted)) == wanted
            total += len(value)
    return total


with ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(client, range(4))), "bytes came back")
