"""Moves the calling process between the network namespaces that pods.bash has made, and between their users."""

import ctypes
import os
import socket
import struct

import harness

USERS = {"SERVER": 61001, "CLIENT": 61002, "HUB": 61003, "TWIN_SERVER": 61004, "TWIN_CLIENT": 61005}
SERVICES = {"10.0.0.1": "10.9.9.9", "fd00::1": "fd09::9"}
CLONE_NEWNET, CAP_KILL, CAP_SYS_ADMIN, CAPABILITY_VERSION = 0x40000000, 5, 21, 0x20080522

kept = [CAP_KILL]  # cases stop and kill their peers

_libc = ctypes.CDLL(None, use_errno=True)
_networks = {pod: os.open(f"/proc/{os.environ[pod]}/ns/net", os.O_RDONLY) for pod in USERS if pod in os.environ}
_current = None


def _keep_capabilities():
    header = ctypes.create_string_buffer(struct.pack("II", CAPABILITY_VERSION, 0))
    sets = (ctypes.c_uint32 * 6)()
    assert _libc.capget(header, sets) == 0
    sets[0], sets[3] = sum(1 << capability for capability in kept), 0
    assert _libc.capset(header, sets) == 0


def enter(pod, as_user=True):
    """The saved user stays root, so that the process or its children can move again."""
    global _current
    if _current == (pod, as_user):
        return
    users = os.environ.get("PODS_USERS")
    if users:
        os.setresuid(0, 0, 0)
    assert _libc.setns(_networks[pod], CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
    if users and as_user:
        os.setgroups([])
        os.setresgid(USERS[pod], USERS[pod], USERS[pod])
        os.setresuid(USERS[pod], USERS[pod], 0)
        _keep_capabilities()
    _current = pod, as_user


# These read files, which the other users may be unable to.
harness.reason_names()
socket.getaddrinfo("10.0.0.1", 1)
