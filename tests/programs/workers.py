"""Forks so many workers in turn, each of which makes so many round trips on a new connection."""

import os
import socket
import sys

WORKERS, ROUND_TRIPS = map(int, sys.argv[1:])

with socket.create_server(("127.0.0.1", 0)) as listener:
    for _ in range(WORKERS):
        if os.fork() == 0:
            ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
            for sender, receiver in [ends, ends[::-1]] * ROUND_TRIPS:
                sender.send(b"x")
                assert receiver.recv(1) == b"x"
            sys.exit()
        assert os.wait()[1] == 0
