"""overhear.py 'SERVER SETTINGS' 'CLIENT SETTINGS' SECONDS: what a capture on loopback shows of a busy stream.

Run it in a new network namespace. It prints "kernel" if the stream is still there after so long, and else "readable" or
"sealed".
"""
import os
import socket
import subprocess
import sys
import time

PORT, SECRET, EXCHANGES = 5000, b"a secret of the program's", 20
IPV4 = 0x0800


def serve():
    with socket.create_server(("127.0.0.1", PORT)) as listener:
        print(flush=True)
        sock, _ = listener.accept()
    while data := sock.recv(100):
        sock.sendall(data)


def talk():
    with socket.create_connection(("127.0.0.1", PORT)) as sock:
        for _ in sys.stdin:
            for _ in range(EXCHANGES):
                sock.sendall(SECRET)
                assert sock.recv(len(SECRET), socket.MSG_WAITALL) == SECRET
            print(flush=True)


def start(role, settings):
    environment = dict(os.environ, **dict(each.split("=", 1) for each in settings.split()))
    return subprocess.Popen([sys.executable, __file__, role], env=environment, stdin=subprocess.PIPE,
                            stdout=subprocess.PIPE, bufsize=0)


def overhear(client):
    """Returns the packets of some exchanges: those of the program's connection, and the others."""
    own, side = [], []
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, socket.htons(IPV4)) as capture:
        client.stdin.write(b"\n")
        assert client.stdout.readline()
        try:
            while packet := capture.recv(65536):
                (own if PORT.to_bytes(2, "big") in (packet[20:22], packet[22:24]) else side).append(packet)
        except BlockingIOError:
            return own, side


def main(server_settings, client_settings, seconds):
    with start("serve", server_settings) as server:
        server.stdout.readline()
        with start("talk", client_settings) as client:
            deadline = time.monotonic() + float(seconds)
            while time.monotonic() < deadline:
                own, side = overhear(client)
                if len(side) >= EXCHANGES and SECRET not in b"".join(own):
                    return "readable" if SECRET in b"".join(side) else "sealed"
                time.sleep(0.005)
    return "kernel"


if len(sys.argv) == 2:
    {"serve": serve, "talk": talk}[sys.argv[1]]()
else:
    print(main(*sys.argv[1:]))
