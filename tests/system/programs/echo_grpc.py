"""echo_grpc.py server|client PORT. A client makes 2,500 calls of 16 KiB and checks the echo."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

ADDRESS = f"127.0.0.1:{sys.argv[2]}"


def serve():
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(ADDRESS)
    server.start()
    server.wait_for_termination()


def call():
    total = 0
    with grpc.insecure_channel(ADDRESS, [("grpc.enable_http_proxy", 0)]) as channel:
        echo = channel.unary_unary("/Test/Echo")
        for _ in range(2500):
            message = os.urandom(16384)
            assert echo(message) == message
            total += len(message)
    print(total, "bytes came back")


serve() if sys.argv[1] == "server" else call()
