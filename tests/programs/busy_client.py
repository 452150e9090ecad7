"""Keeps one connection to the echo server at a port busy, until it is killed or a reply is wrong."""

import os
import socket
import sys

with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    while True:
        message = os.urandom(100)
        connection.sendall(message)
        assert connection.recv(len(message), socket.MSG_WAITALL) == message
