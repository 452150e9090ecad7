"""Poses as an HTTP proxy, to leave its client with unread bytes on an upgraded connection.

usage: wordy_proxy.py PORT

socat reads a proxy's reply a byte at a time, so a long one makes the connection busy. The reply's
last line and the start of the file `sent` then go in one write, and this prints whether that
crossed TCP. The rest of the file follows. What comes back is written to `returned`.
"""

import socket
import sys
import threading
import time
from pathlib import Path

from tcp_counts import written_to_tcp

HEADERS = 200
EARLY_BYTES = 1000


def send_reply_and_file(connection: socket.socket) -> None:
    sent = Path("sent").read_bytes()
    connection.sendall(b"HTTP/1.0 200 OK\r\n")
    for _ in range(HEADERS):
        connection.sendall(b"Wait: more\r\n")
        # Both ends must be making calls for the upgrade to advance.
        time.sleep(0.001)
    before = written_to_tcp(connection)
    connection.sendall(b"\r\n" + sent[:EARLY_BYTES])
    print("on the ring" if written_to_tcp(connection) == before else "on TCP")
    connection.sendall(sent[EARLY_BYTES:])
    connection.shutdown(socket.SHUT_WR)


def main() -> None:
    connection, _ = socket.create_server(("127.0.0.1", int(sys.argv[1]))).accept()
    incoming = connection.makefile("rb")
    while incoming.readline().strip():
        pass
    threading.Thread(target=send_reply_and_file, args=[connection]).start()
    Path("returned").write_bytes(incoming.read())


main()
