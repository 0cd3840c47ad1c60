"""confine.py RESTRICTION[,RESTRICTION...] COMMAND...: runs it under a seccomp filter, as a service manager would."""

import ctypes
import errno
import os
import socket
import struct
import sys

CALLS = {
    "x86_64": {"socket": 41, "eventfd": 290, "memfd": 319, "mempolicy": 238, "affinity": 203, "acct": 163},
    "aarch64": {"socket": 198, "eventfd": 19, "memfd": 279, "mempolicy": 237, "affinity": 122, "acct": 89},
}[os.uname().machine]
FAMILIES = {"netlink": socket.AF_NETLINK, "unix": socket.AF_UNIX}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL_WITH, KILL = 0x7FFF0000, 0x50000, 0x80000000


def rule(name):
    if name in FAMILIES:
        return [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 3, CALLS["socket"]), (LOAD, 0, 0, 16),
                (JUMP_IF_EQUAL, 0, 1, FAMILIES[name]), (RETURN, 0, 0, FAIL_WITH | errno.EAFNOSUPPORT)]
    verdict = KILL if name.startswith("kill:") else FAIL_WITH | errno.EPERM
    return [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, CALLS[name.removeprefix("kill:")]), (RETURN, 0, 0, verdict)]


steps = [step for name in sys.argv[1].split(",") for step in rule(name)] + [(RETURN, 0, 0, ALLOW)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
