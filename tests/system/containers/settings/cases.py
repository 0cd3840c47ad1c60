"""Cases that need settings of their own, which meet.bats gives them."""

import os
import socket

from harness import case, same
from scenes import SERVER, TCP_SAVE_SYN, becomes_fast, dial, in_kernel, listen, serve, set_kernel, stays_slow


@case
def bad_folder():
    stays_slow(dial(serve()[0]), os.environ["CLIENTS_REASON"], "meet-folder")


@case
def key_stands_in_for_the_syn():
    set_kernel("SERVER", "ipv4/tcp_syncookies", 2)
    port = serve()[0]
    for sock in [dial(port, SERVER) for _ in range(3)]:
        becomes_fast(sock)


@case
def meeting_comes_before_the_fabric():
    port = serve()[0]
    for _ in range(3):
        becomes_fast(dial(port, SERVER))
    with open("/proc/self/maps") as maps:
        assert "libfabric" not in maps.read()


@case
def unset():
    same(in_kernel(listen(), socket.IPPROTO_TCP, TCP_SAVE_SYN), 0)
    stays_slow(dial(serve()[0], SERVER), "no-key", "no-key")
    with open("/proc/self/maps") as maps:
        assert "libsodium" not in maps.read()
