"""Forks so many workers in turn, each of which makes so many round trips on a connection that it inherits."""

import os
import socket
import sys

WORKERS, ROUND_TRIPS = map(int, sys.argv[1:])

with socket.create_server(("127.0.0.1", 0)) as listener:
    for _ in range(WORKERS):
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        ready, closed = os.pipe()
        if os.fork() == 0:
            os.read(ready, 1)
            for sender, receiver in [ends, ends[::-1]] * ROUND_TRIPS:
                sender.send(b"x")
                assert receiver.recv(1) == b"x"
            sys.exit()
        for end in ends:
            end.close()
        os.write(closed, b"x")
        assert os.wait()[1] == 0
