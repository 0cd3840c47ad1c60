"""The conformance cases, with whoever listens in the server's pod and whoever connects in the client's, behind DNAT."""

import os
import runpy
import shutil
import socket
import sys
from pathlib import Path

import harness
import pods

ADDRESSES = {"127.0.0.1": "10.0.0.1", "::ffff:127.0.0.1": "::ffff:10.0.0.1", "::1": "fd00::1"}
# It compares the names that the two ends see, which NAT makes differ on kernel TCP too.
WITHOUT_NAT = "still_looks_like_a_tcp_socket"
_init, _connect, _create_server = socket.socket.__init__, socket.socket.connect, socket.create_server
_side = "CLIENT"


def init(sock, family=-1, type=-1, proto=-1, fileno=None):
    if fileno is None and family in (socket.AF_INET, socket.AF_INET6):
        pods.enter(_side)
    _init(sock, family, type, proto, fileno)


def connect(sock, address):
    if sock.family != socket.AF_UNIX and WITHOUT_NAT not in sys.argv:
        address = (pods.SERVICES[address[0]], address[1])
    _connect(sock, address)


def create_server(address, **options):
    global _side
    _side = "SERVER"
    listener = _create_server((ADDRESSES.get(address[0], address[0]), address[1]), **options)
    _side = "CLIENT"
    return listener


for path in sorted(Path(harness.__file__).with_name("cases").glob("*.py")):
    runpy.run_path(str(path))
if "--one" in sys.argv:
    if "heir_in_a_new_pid_namespace" in sys.argv:
        pods.kept.append(pods.CAP_SYS_ADMIN)
    # An interpreter in root's home is out of the other users' reach.
    sys.executable = shutil.which("python3", path=os.defpath) or sys.executable
    pods.enter("SERVER")
    socket.socket.__init__, socket.socket.connect, socket.create_server = init, connect, create_server
