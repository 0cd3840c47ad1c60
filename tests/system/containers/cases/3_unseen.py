"""The program sees nothing of the probe, and keeps its own use of the same features."""

import select
import socket
import struct
import subprocess
import threading
import time

import harness
import pods
from harness import case, raises, read_exactly, same
from scenes import SERVICE, TCP_SAVE_SYN, TCP_SAVED_SYN, answer, becomes_fast, chat, dial, in_kernel, listen, serve

SO_TIMESTAMPING, TX_SOFTWARE, SOFTWARE, ONLY_STAMP = 37, 1 << 1, 1 << 4, 1 << 11


def by_poll(sock):
    waiter = select.poll()
    waiter.register(sock, select.POLLIN)
    return lambda: [events for _, events in waiter.poll(20_000)]


def by_select(sock):
    return lambda: [select.POLLIN for _ in select.select([sock], [], [], 20)[0]]


def by_epoll(sock, flags=0):
    waiter = select.epoll()
    waiter.register(sock, select.EPOLLIN | flags)
    return lambda: [events for _, events in waiter.poll(20)]


WAYS = [by_poll, by_select, by_epoll, lambda sock: by_epoll(sock, select.EPOLLONESHOT)]


def sees_only_the_reply(sock, wait):
    same(wait(), [select.POLLIN])
    same(len(sock.recv(64, socket.MSG_DONTWAIT)), 64)


@case
def other_threads_see_no_error():
    port = serve()[0]
    for way in 50 * WAYS:
        with dial(port) as sock:
            wait = way(sock)
            writer = threading.Timer(0.001, sock.sendall, [b"x" * 64])
            writer.start()
            sees_only_the_reply(sock, wait)
            writer.join()


@case
def retransmitted_probe_is_not_seen():
    """The first packet is lost, so its second copy comes to the error queue while the program waits."""

    def nft(command):
        pods.enter("SERVER", as_user=False)
        subprocess.run(["nft", command], check=True)

    port = serve()[0]
    socks = [dial(port) for _ in range(len(WAYS) + 1)]
    chain = "add table inet loss; add chain inet loss in { type filter hook input priority 0; }"
    nft(f"{chain}; add rule inet loss in tcp dport {port} drop")
    pods.enter("CLIENT")
    for sock in socks:
        sock.sendall(b"x" * 64)
    harness.reap(harness.spawn(nft, "delete table inet loss"))
    same(read_exactly(socks[-1], 64)[:1], b"S")
    time.sleep(0.1)
    for sock, way in zip(socks, WAYS):
        sees_only_the_reply(sock, way(sock))
    with raises(BlockingIOError):
        socks[-1].recvmsg(1, 256, socket.MSG_ERRQUEUE)


@case
def options_are_unchanged():
    listener = listen()
    sock = dial(listener.getsockname()[1])
    accepted = listener.accept()[0]
    sock.sendall(b"x")
    same(accepted.recv(64), b"x")
    same(in_kernel(listener, socket.IPPROTO_TCP, TCP_SAVE_SYN), 1)
    for end in listener, accepted, sock:
        same(end.getsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN), 0)
        same(end.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 256), b"")
        same(end.getsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING), 0)
        same(end.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), 0)


@case
def program_gets_the_syn_that_it_asked_for():
    def server(listener):
        sock = listener.accept()[0]
        for _ in range(300):
            sock.sendall(b"S" + read_exactly(sock, 64)[1:])
        time.sleep(0.05)
        same(sock.getsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN), 1)
        syn = sock.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 256)
        same((syn[0], syn[33] & 2), (0x45, 2))
        answer(sock, b"S")

    listener = listen()
    listener.setsockopt(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)
    harness.spawn(server, listener)
    becomes_fast(dial(listener.getsockname()[1]))


@case
def program_gets_its_own_timestamps_and_no_others():
    port = serve()[0]
    for writes_before in 0, 1:
        sock = dial(port, SERVICE)
        chat(sock, rounds=writes_before)
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, TX_SOFTWARE | SOFTWARE | ONLY_STAMP)
        chat(sock, rounds=1)
        same(by_poll(sock)(), [select.POLLERR])
        packet, notes = sock.recvmsg(256, 512, socket.MSG_ERRQUEUE)[:2]
        kinds = {struct.unpack_from("8xI", data)[0] for level, _, data in notes if level == socket.IPPROTO_IP}
        same((packet, kinds), (b"", {0}))  # SCM_TSTAMP_SND, where a probe's is SCHED
        with raises(BlockingIOError):
            while sock.recvmsg(256, 512, socket.MSG_ERRQUEUE)[0] == b"":
                pass
