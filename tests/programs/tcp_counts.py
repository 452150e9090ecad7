"""The bytes that have crossed TCP, by sock_diag. Under the library, TCP_INFO counts ring bytes too."""

import socket
import struct

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
INET_DIAG_INFO = 2
FIRST_ATTRIBUTE = 88


def written_to_tcp(connection: socket.socket) -> int:
    """For a live IPv4 connection. It grows with every write that the kernel takes."""
    (own, own_port), (peer, peer_port) = connection.getsockname(), connection.getpeername()
    ends = struct.pack("!HH16s16s", own_port, peer_port, socket.inet_aton(own), socket.inet_aton(peer))
    wanted = 1 << (INET_DIAG_INFO - 1)
    body = struct.pack("=BBBxi36s4xq", socket.AF_INET, socket.IPPROTO_TCP, wanted, -1, ends, -1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as netlink:
        netlink.send(struct.pack("=IHH8x", 16 + len(body), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST) + body)
        attributes = netlink.recv(1024)[FIRST_ATTRIBUTE:]
    while (head := struct.unpack_from("=HH", attributes))[1] != INET_DIAG_INFO:
        attributes = attributes[(head[0] + 3) & ~3 :]
    unsent, sent, resent = struct.unpack_from("=144xI52xQQ", attributes, 4)
    return int(unsent + sent - resent)
