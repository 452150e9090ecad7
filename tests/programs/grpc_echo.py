"""A gRPC server that returns each message, and a client that checks it: grpc_echo.py server|client PORT"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

CALLS = 3000
MESSAGE_BYTES = 4096


def serve(address: str) -> None:
    server = grpc.server(ThreadPoolExecutor(2))
    echo: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(lambda message, _: message)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Mirror", {"Echo": echo})])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def call(address: str) -> None:
    """Prints how many bytes of payload went either way."""
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        echo: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/Mirror/Echo")
        for _ in range(CALLS):
            message = os.urandom(MESSAGE_BYTES)
            assert echo(message, timeout=30) == message
    print(2 * CALLS * MESSAGE_BYTES)


{"server": serve, "client": call}[sys.argv[1]](f"127.0.0.1:{sys.argv[2]}")
