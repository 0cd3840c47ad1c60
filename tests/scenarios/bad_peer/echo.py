"""echo.py PORT threads|epoll|poll: an echo server on loopback that waits in one of three ways."""

import contextlib
import os
import selectors
import socket
import sys
import threading


def echo_once(stream):
    with contextlib.suppress(ConnectionError):
        if data := stream.recv(4096):
            stream.sendall(data)
            return True
    return False


def echo_all(stream):
    with stream:
        while echo_once(stream):
            pass


def serve_with_threads(listener):
    while True:
        threading.Thread(target=echo_all, args=(listener.accept()[0],)).start()


def serve_with(selector, listener):
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif not echo_once(key.fileobj):
                selector.unregister(key.fileobj)
                key.fileobj.close()


server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
if "FABSOCK_UPGRADE_AFTER" not in os.environ:
    server.setsockopt(0xFAB5, 4, 1)  # busy from the start
if sys.argv[2] == "threads":
    serve_with_threads(server)
serve_with(selectors.EpollSelector() if sys.argv[2] == "epoll" else selectors.PollSelector(), server)
