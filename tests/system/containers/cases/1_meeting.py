"""Streams that must reach shared memory, and what they leave in the folder."""

import contextlib
import os
import signal
import socket
import threading
import time

import pods
from harness import (
    Cue,
    accept,
    case,
    interposed,
    kernel_bytes,
    pattern,
    raises,
    read_exactly,
    reap,
    reason_of,
    same,
    spawn,
)
from scenes import (
    FOLDER,
    SERVER,
    answer,
    becomes_fast,
    chat,
    dial,
    keep_off,
    listen,
    names,
    serve,
    servers_reason,
    set_kernel,
    stays_slow,
    stop,
    until,
    waiting_name,
)

CLONE_NEWPID = 0x20000000


def mappings(word):
    with open("/proc/self/maps") as maps:
        return sum(word in line for line in maps)


@case
def meets_over_a_bridge_and_through_nat_on_both_families():
    for address, service in pods.SERVICES.items():
        port = serve(address=address)[0]
        for target in address, service:
            with dial(port, target) as sock:
                becomes_fast(sock)
    same(mappings("libfabric"), 0)
    until(lambda: not names(), "an empty folder")


@case
def many_streams_share_one_channel():
    port = serve()[0]
    socks = [dial(port) for _ in range(60)]
    until(lambda: all([chat(sock, rounds=30) for sock in socks]), "all off the kernel")
    same(mappings("fabsock-mailbox"), 1)


@case
def proven_stream_comes_back_after_a_hand_back():
    sock = dial(serve()[0])
    for _ in range(3):
        becomes_fast(sock)
        sock.setsockopt(0xFAB5, 3, 1)
        until(lambda: not chat(sock, rounds=1), "back on the kernel")


@case
def only_a_stream_that_outlives_its_short_kin_meets():
    port = serve()[0]
    with dial(port) as sock:
        chat(sock)
    with dial(port) as sock:
        chat(sock)
        same((reason_of(sock), servers_reason(sock)), ("not-busy", "not-busy"))
        becomes_fast(sock)


@case
def download_after_one_long_request():
    def send(listener):
        sock = accept(listener)
        same(read_exactly(sock, 200_000), pattern(200_000))
        with contextlib.suppress(OSError):
            while True:
                sock.sendall(pattern(1_000_003))

    def is_fast():
        before = kernel_bytes(sock)
        same(read_exactly(sock, 1_000_003), pattern(1_000_003))
        return kernel_bytes(sock) == before

    listener = listen()
    spawn(send, listener)
    sock = dial(listener.getsockname()[1])
    same(sock.sendmsg([pattern(100), b"", pattern(199_900, 100)]), 200_000)
    until(is_fast, "off the kernel")


@case
def late_probe_after_corked_writes():
    sock = dial(serve()[0])
    for _ in range(10):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        sock.sendall(b"c" * 64)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
        read_exactly(sock, 64)
    becomes_fast(sock)


def relay(source, target, change):
    with contextlib.suppress(AssertionError, OSError):
        while True:
            target.sendall(change(read_exactly(source, 64)))


def proxy(listener, port, prepare):
    """Marks each reply as having passed it."""
    near, far = prepare(listener.accept()[0]), prepare(socket.create_connection((SERVER, port)))
    threading.Thread(target=relay, args=(near, far, bytes)).start()
    relay(far, near, lambda reply: reply.replace(b"S", b"P"))


def through_proxy(prepare):
    port = serve()[0]
    listener = listen("HUB", "10.0.0.254")
    spawn(proxy, listener, port, prepare)
    return dial(listener.getsockname()[1], "10.0.0.254")


@case
def proxy_that_stays_on_the_kernel_is_not_bypassed():
    stays_slow(through_proxy(keep_off), "not-met", "not-met", mark=b"P")


@case
def proxy_with_fast_hops_is_not_bypassed():
    sock = through_proxy(lambda sock: sock)
    becomes_fast(sock, b"P")
    for _ in range(20):
        assert chat(sock, b"P")


def twins(port, prepare_server, client):
    """Two connections of one 4-tuple, made at once so that their sequence numbers are close."""
    go = Cue()

    def server(listener, twin):
        answer(prepare_server(listener.accept()[0], twin), b"%d" % twin)

    def connect(pod, twin):
        pods.enter(pod)
        sock = socket.socket()
        sock.bind(("10.0.0.2", port))
        go.wait()
        sock.connect((SERVER, port))
        client(sock, twin)

    for twin, pod in enumerate(["SERVER", "TWIN_SERVER"]):
        spawn(server, listen(pod, port=port), twin)
    clients = [spawn(connect, pod, twin) for twin, pod in enumerate(["CLIENT", "TWIN_CLIENT"])]
    time.sleep(0.2)
    os.write(go.writer, b"!!")
    for pid in clients:
        reap(pid)


@case
def twins_each_find_their_own_peer():
    twins(7001, lambda sock, twin: sock, lambda sock, twin: becomes_fast(sock, b"%d" % twin))


@case
def halves_of_twins_never_meet():
    """Only the first connection's client and the second's server come to the folder."""
    done = Cue()

    def client(sock, twin):
        if twin:
            threading.Thread(target=lambda: (done.wait(), os._exit(0))).start()
            keep_off(sock)
            while not chat(sock, b"1"):
                pass
            raise AssertionError("it left the kernel")
        until(lambda: chat(sock, b"0") or reason_of(sock) in ("not-met", "wrong-proof"), "a reason")
        assert not chat(sock, b"0")
        done.give()

    twins(7002, lambda sock, twin: sock if twin else keep_off(sock), client)


@case
def successor_clears_what_a_killed_server_left():
    port, server = serve()
    sock = keep_off(dial(port))
    waiting_name(sock)
    stop(server)
    same(len(names()), 2)
    bystander = os.path.join(FOLDER, "other.sock")
    socket.socket(socket.AF_UNIX).bind(bystander)
    becomes_fast(dial(serve()[0]))
    until(lambda: names() == ["other.sock"], "only what is not ours")
    os.unlink(bystander)


@case
def heir_that_cannot_see_the_peer_gets_no_clean_end():
    """Both ends are killed with bytes on the link, and a process id cannot tell the owner's parent so."""
    busy, stopped, written, killed = Cue(), Cue(), Cue(), Cue()

    def first_process(listener):
        sock = listener.accept()[0]
        owner = spawn(answer, sock, b"S")
        busy.wait()
        os.kill(owner, signal.SIGSTOP)
        os.waitpid(owner, os.WUNTRACED)
        stopped.give()
        killed.wait()
        stop(owner)
        with raises(ConnectionResetError, ConnectionAbortedError):
            sock.recv(64)

    def container(listener):
        pods.enter("SERVER", as_user=False)
        same(interposed.unshare(CLONE_NEWPID), 0)
        reap(spawn(first_process, listener))

    def client(port):
        sock = dial(port)
        becomes_fast(sock)
        busy.give()
        stopped.wait()
        sock.sendall(b"lost")
        written.give()
        signal.pause()

    listener = listen()
    server, peer = spawn(container, listener), spawn(client, listener.getsockname()[1])
    written.wait()
    stop(peer)
    killed.give()
    reap(server)


@case
def syn_cookies_leave_no_proof():
    set_kernel("SERVER", "ipv4/tcp_syncookies", 2)
    stays_slow(dial(serve()[0]), "not-met", "no-proof")
    set_kernel("SERVER", "ipv4/tcp_syncookies", 1)


@case
def ipv6_without_flow_labels_leaves_no_proof():
    set_kernel("CLIENT", "ipv6/auto_flowlabels", 0)
    stays_slow(dial(serve(address="fd00::1")[0], "fd09::9"), "no-proof", "no-proof")
    set_kernel("CLIENT", "ipv6/auto_flowlabels", 1)
