"""A third process that can write the folder keeps a stream on the kernel at worst."""

import os
import re
import select
import socket
import struct
import subprocess
import time

import pods
from harness import Cue, case, reap, same, spawn
from scenes import (
    FOLDER,
    answer_all,
    becomes_fast,
    chat,
    dial,
    keep_off,
    listen,
    names,
    serve,
    servers_reason,
    stays_slow,
    until,
    waiting_name,
)

POINT = bytes.fromhex("e2f2ae0a6abc4e71a884a961c500515f58e30b6aa582dd8db6a65945e08d2d76")  # the group's base
HELLO, ANSWER, CONFIRMATION, REFUSAL = 1, 2, 3, 4


def message(kind, name, version=1):
    prefix, slot = name.removeprefix("fabsock-").split(".")
    return struct.pack("<4sBBHBB6x", b"FSMT", version, kind, int(prefix, 16), int(slot), 1) + 2 * POINT + bytes(16)


def call(name):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.connect(os.path.join(FOLDER, name))
    return sock


def take_name(name):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.bind(os.path.join(FOLDER, name))
    os.chmod(os.path.join(FOLDER, name), 0o666)
    sock.listen()
    return sock


def last_word(sock):
    """What comes next, which must bring no descriptor."""
    data, descriptors = socket.recv_fds(sock, 256, 4)[:2]
    same(descriptors, [])
    return data


def waiting():
    return [name for name in names() if "." in name]


def lonely_server():
    """Returns a client that has yet to grow busy, and the name under which its server waits for it."""
    listener = listen()
    listener.setsockopt(0xFAB5, 4, 1)  # busy from the start
    spawn(answer_all, listener)
    sock = dial(listener.getsockname()[1])
    until(lambda: any("." in name for name in names()), "a name in the folder")
    return sock, next(name for name in names() if "." in name)


def beside(sock, function, *arguments):
    """Runs it in a child that may change any name in the folder, and returns once that has said that it is ready."""
    ready = Cue()
    pid = spawn(lambda: (sock.close(), pods.enter("HUB", as_user=False), function(ready.give, *arguments)))
    ready.wait()
    return pid


def displace(name, stand_in):
    """Puts stand_in(name) at all the names of the prefix, and returns them."""
    made = []
    for slot in "3210":
        made.append(stand_in("new"))
        os.rename(os.path.join(FOLDER, "new"), os.path.join(FOLDER, name[:-1] + slot))
    return made


def guess(name):
    """Returns how many of its wrong proofs were answered."""
    answered = 0
    for _ in range(20):
        try:
            guesser = call(name)
            guesser.send(message(HELLO, name))
            if last_word(guesser)[:4] != b"FSMT":
                continue
        except (FileNotFoundError, ConnectionError):
            continue
        answered += 1
        guesser.send(message(CONFIRMATION, name))
        same(last_word(guesser), b"")
    return answered


@case
def guesses_at_all_connections_together_are_limited_and_counted():
    port, server = serve()
    answered, began = 0, time.monotonic()
    for _ in range(40):
        with keep_off(dial(port)) as sock:
            until(lambda: chat(sock) or waiting() or servers_reason(sock) == "wrong-proof", "a name, or a refusal")
            answered += sum(guess(name) for name in waiting())
        until(lambda: not waiting(), "an empty folder")
    assert 256 <= answered <= 257 + (time.monotonic() - began) / 10, answered
    pods.enter("HUB", as_user=False)
    metrics = subprocess.check_output([os.environ["FABSOCK"], "metrics", str(server)], text=True)
    same(re.findall(r"^fabsock_wrong_proofs_total.* (\d+)$", metrics, re.MULTILINE), [str(answered)])


@case
def guesses_at_the_server_are_limited():
    sock = keep_off(dial(serve()[0]))
    same(guess(waiting_name(sock)), 8)
    stays_slow(sock, None, "wrong-proof")


@case
def wrong_and_silent_visitors_do_not_stop_the_true_peer():
    sock, name = lonely_server()
    guesser, newer = call(name), call(name)
    guesser.send(message(HELLO, name))
    same(last_word(guesser)[5], ANSWER)
    newer.send(message(HELLO, name, version=2))
    same(last_word(newer)[4:6], bytes([1, REFUSAL]))
    silent = [call(name) for _ in range(40)]
    becomes_fast(sock)
    same(last_word(guesser), b"")
    del silent


@case
def guesses_at_the_client_are_limited():
    def pose(ready, name):
        listeners, answered = displace(name, take_name), 0
        ready()
        while called := select.select(listeners, [], [], 0.7 if answered >= 8 else None)[0]:
            visitor = called[0].accept()[0]
            same(last_word(visitor)[5], HELLO)
            visitor.send(message(ANSWER, name))
            same(last_word(visitor), b"")
            answered += 1
        same(answered, 8)

    sock, name = lonely_server()
    pid = beside(sock, pose, name)
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        stays_slow(sock, "wrong-proof")
    reap(pid)


@case
def relayed_proof_fails():
    """The server stays in the folder that it has open, and the client finds the relay under the very same name."""

    def relay(ready, name):
        os.rename(FOLDER, FOLDER + ".old")
        os.mkdir(FOLDER)
        os.chmod(FOLDER, 0o1777)
        listener = take_name(name)
        ready()
        client, server = listener.accept()[0], call(f"{FOLDER}.old/{name}")
        server.send(last_word(client))
        reply = last_word(server)
        same(reply[5], ANSWER)
        client.send(reply)
        same(last_word(client), b"")

    sock, name = lonely_server()
    pid = beside(sock, relay, name)
    stays_slow(sock, "wrong-proof")
    reap(pid)


@case
def symlinks_are_not_followed():
    def plant(ready, name):
        private = take_name("private")
        displace(name, lambda new: os.symlink("private", os.path.join(FOLDER, new)))
        os.chmod(os.path.join(FOLDER, "private"), 0o646)
        ready()
        done.wait()
        same(select.select([private], [], [], 0)[0], [])
        same(os.stat(os.path.join(FOLDER, "private")).st_mode & 0o777, 0o646)

    sock, name = lonely_server()
    done = Cue()
    pid = beside(sock, plant, name)
    stays_slow(sock, "not-met", "not-met")
    done.give()
    reap(pid)


@case
def one_squatted_name_is_passed_over():
    def squat(ready, name):
        squatter = take_name("new")
        os.rename(os.path.join(FOLDER, "new"), os.path.join(FOLDER, name))
        ready()
        while squatter.accept()[0].close() is None:
            pass

    sock, name = lonely_server()
    beside(sock, squat, name)
    becomes_fast(sock)
