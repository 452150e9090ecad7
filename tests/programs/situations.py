"""Puts a connection in the situation that its argument names, prints its inode, and waits.

Both ends are in this process, unless the situation needs another.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

Socket = socket.socket
Pair = tuple[Socket, Socket]

LIBC = ctypes.CDLL("libc.so.6")
IS_ARM = os.uname().machine == "aarch64"
CALLS = {
    "read": (0, 63),
    "write": (1, 64),
    "ioctl": (16, 29),
    "socket": (41, 198),
    "shutdown": (48, 210),
    "fcntl": (72, 25),
    "reboot": (169, 142),
    "memfd_create": (319, 279),
}
DENY, KILL, ALLOW = 0x50001, 0x80000000, 0x7FFF0000
CLONE_FILES, CLONE_NEWNET = 0x400, 0x40000000
IO_URING_SETUP, IORING_SETUP_SQPOLL = 425, 2
SO_TIMESTAMP = 29
SO_TXTIME = 61
UNKNOWN_IOCTL = 0x7A7A
BUSY = 300

# What must stay open while the test looks.
kept: list[object] = []
SITUATIONS: dict[str, Callable[[], Socket]] = {}


def situation(make: Callable[[], Socket]) -> Callable[[], Socket]:
    SITUATIONS[make.__name__] = make
    return make


def listen(host: str = "127.0.0.1", port: int = 0) -> Socket:
    listener = socket.create_server((host, port))
    kept.append(listener)
    return listener


def pair(host: str = "127.0.0.1") -> Pair:
    listener = listen(host)
    ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    kept.append(ends)
    return ends


def chat(ends: Pair, times: int = BUSY) -> Pair:
    for _ in range(times):
        for sender, receiver in (ends, ends[::-1]):
            sender.send(b"x" * 10)
            receiver.recv(10, socket.MSG_WAITALL)
    return ends


def shell(line: str) -> None:
    subprocess.run(["sh", "-ec", line], check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})


def sandbox(call: str, verdict: int = DENY, argument: tuple[int, int] | None = None) -> None:
    """Gives `verdict` for a call, or only for that value of the argument with that index."""
    load, unless_equal, give = 0x20, 0x15, 0x06
    test = []
    if argument:
        test = [(load, 0, 0, 16 + 8 * argument[0]), (unless_equal, 0, 1, argument[1])]
    steps = [(load, 0, 0, 0), (unless_equal, 0, len(test) + 1, CALLS[call][IS_ARM]), *test]
    steps += [(give, 0, 0, verdict), (give, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    assert LIBC.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert LIBC.prctl(set_seccomp, filter_mode, program, 0, 0) == 0


def sleeper(end: Socket, environment: dict[str, str] | None) -> None:
    """Starts a program that inherits a socket."""
    kept.append(subprocess.Popen(["/bin/sleep", "600"], pass_fds=[end.fileno()], env=environment))


def with_other_process(environment: dict[str, str]) -> tuple[Socket, int]:
    """Chats with another process, which then stops reading. Returns our end and its id."""
    listener = listen()
    command = [sys.executable, __file__, "echo", str(listener.getsockname()[1])]
    other = subprocess.Popen(command, env=environment)
    end = listener.accept()[0]
    for _ in range(BUSY):
        end.send(b"x")
        end.recv(1)
    return end, other.pid


def echo(port: int) -> None:
    end = socket.create_connection(("127.0.0.1", port))
    for _ in range(BUSY):
        end.send(end.recv(1))
    signal.pause()


def fork(child: Callable[[], object]) -> int:
    pid = os.fork()
    if pid == 0:
        child()
        os._exit(0)
    return pid


def after_upgrade(name: str, action: Callable[[Socket], object]) -> None:
    def make() -> Socket:
        end = chat(pair())[0]
        action(end)
        return end

    SITUATIONS[name] = make


after_upgrade("busy", lambda end: None)
after_upgrade("harmless_sandbox", lambda end: sandbox("reboot"))
after_upgrade("deadly_sandbox", lambda end: sandbox("reboot", KILL))
after_upgrade("denying_sandbox", lambda end: sandbox("shutdown"))
after_upgrade("forked", lambda end: fork(signal.pause))
after_upgrade("inherited", lambda end: sleeper(end, {}))
after_upgrade("low_water_mark", lambda end: end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2))
after_upgrade("shut_for_reading", lambda end: end.shutdown(socket.SHUT_RD))
after_upgrade("standard_stream", lambda end: os.dup2(end.fileno(), 0))
after_upgrade("urgent_data", lambda end: end.send(b"now!", socket.MSG_OOB))
after_upgrade("option", lambda end: end.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1))


@situation
def ioctl() -> Socket:
    # A filter that gives error 0 plays a later kernel, which knows the request.
    sandbox("ioctl", DENY & ~0xFFFF, (1, UNKNOWN_IOCTL))
    end = chat(pair())[0]
    fcntl.ioctl(end, UNKNOWN_IOCTL)
    return end


@situation
def quiet() -> Socket:
    return chat(pair(), 1)[0]


@situation
def listening() -> Socket:
    return listen()


@situation
def talking() -> Socket:
    ends = chat(pair())
    threading.Thread(target=chat, args=(ends, 1 << 60), daemon=True).start()
    return ends[0]


@situation
def badly_named() -> Socket:
    set_name = 15
    LIBC.prctl(set_name, b"\x1b[2J\n\xc2\x9b\xff) x", 0, 0, 0)
    return quiet()


@situation
def plain_peer() -> Socket:
    return with_other_process({})[0]


@situation
def peer_of_other_release() -> Socket:
    return with_other_process({"LD_PRELOAD": sys.argv[2], "FAULT_VERSION": "greeting"})[0]


@situation
def dead_peer() -> Socket:
    end, other = with_other_process(dict(os.environ))
    end.send(b"never read")
    os.kill(other, signal.SIGKILL)
    os.waitpid(other, 0)
    with suppress(ConnectionResetError):
        end.recv(1)
    return end


@situation
def peer_left() -> Socket:
    ends = chat(pair())
    ends[1].setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
    return chat(ends, 1)[0]


@situation
def scribbled() -> Socket:
    ends = chat(pair())
    with open("/proc/self/maps") as maps:
        for line in maps:
            if line.endswith("/memfd:rsocket (deleted)\n"):
                ctypes.memset(int(line.split("-")[0], 16), 0x55, 8192)
    with suppress(OSError):
        ends[0].send(b"x")
    return ends[0]


@situation
def on_a_network() -> Socket:
    shell("ip address add 192.0.2.1/32 dev lo")
    return chat(pair("192.0.2.1"), 60)[0]


@situation
def on_two_hosts() -> Socket:
    here, far = threading.get_native_id(), list[Socket]()

    def other_host() -> None:
        assert LIBC.unshare(CLONE_NEWNET) == 0
        shell(
            f"ip link add far type veth peer name near netns {here};"
            "ip address add 192.0.2.2/24 dev far; ip link set far up"
        )
        far.append(listen("192.0.2.2"))

    thread = threading.Thread(target=other_host)
    thread.start()
    thread.join()
    shell("ip address add 192.0.2.1/24 dev near; ip link set near up")
    ends = socket.create_connection(far[0].getsockname()), far[0].accept()[0]
    kept.append(ends)
    return chat(ends)[0]


@situation
def translated() -> Socket:
    listener = listen(port=81)
    shell(
        "nft 'add table ip t; add chain ip t c { type nat hook postrouting priority 100; };"
        " add rule ip t c tcp sport 1000 snat to :2000'"
    )
    # The server sees the first come from the second's port.
    ends = socket.create_connection(("127.0.0.1", 81), None, ("", 1000)), listener.accept()[0]
    decoy = socket.create_connection(("127.0.0.1", 81), None, ("", 2000)), listener.accept()[0]
    kept.extend([ends, decoy])
    return chat(ends)[1]


@situation
def netlink_denied() -> Socket:
    sandbox("socket", argument=(0, socket.AF_NETLINK))
    return chat(pair())[0]


@situation
def memory_denied() -> Socket:
    sandbox("memfd_create")
    return chat(pair())[0]


@situation
def locks_denied() -> Socket:
    sandbox("fcntl", argument=(1, fcntl.F_SETLK))
    ends = chat(pair())
    fork(signal.pause)
    return ends[0]


@situation
def out_of_descriptors() -> Socket:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    ends = chat(pair())
    with suppress(OSError):
        while True:
            kept.append(Socket())
    return ends[0]


@situation
def descriptors_regained() -> Socket:
    first = out_of_descriptors()
    ends = kept[1]
    assert isinstance(ends, tuple) and ends[0] is first
    del kept[2:]
    return chat(ends, 3 * BUSY)[0]


@situation
def received() -> Socket:
    if len(sys.argv) < 4:
        fds = [end.detach() for end in pair()]
        for fd in fds:
            os.set_inheritable(fd, True)
        os.execv(sys.executable, [sys.executable, *sys.argv, *map(str, fds)])
    near, far = (Socket(fileno=int(fd)) for fd in sys.argv[-2:])
    kept.append(far)
    return chat((near, far), 5000)[0]


@situation
def passed() -> Socket:
    end, (post, box) = chat(pair())[0], socket.socketpair()
    kept.append(box)
    socket.send_fds(post, [b"x"], [end.fileno()])
    return end


@situation
def passed_and_received() -> Socket:
    end = passed()
    box = kept[-1]
    assert isinstance(box, Socket)
    socket.recv_fds(box, 1, 1)
    return end


@situation
def with_a_doorbell() -> Socket:
    with tempfile.TemporaryFile() as device:
        device.truncate(mmap.PAGESIZE)
        kept.append(mmap.mmap(device.fileno(), mmap.PAGESIZE, prot=mmap.PROT_WRITE))
    return chat(pair())[0]


@situation
def moved_away() -> Socket:
    end = quiet()
    assert LIBC.unshare(CLONE_NEWNET) == 0
    return end


@situation
def left_behind() -> Socket:
    ends = pair()
    assert LIBC.unshare(CLONE_NEWNET) == 0
    return chat(ends)[0]


@situation
def back_on_tcp() -> Socket:
    ends = chat(pair())
    ends[0].setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
    return chat(ends, 2 * BUSY)[0]


@situation
def daemon() -> Socket:
    listener = listen()
    if os.fork():
        listener.close()
        signal.pause()
    kept.append((socket.create_connection(listener.getsockname()), listener.accept()))
    return listener


@situation
def all_closed() -> Socket:
    for end in chat(pair()):
        end.close()
    return listen()


@situation
def idle_after_shortage() -> Socket:
    end = out_of_descriptors()
    del kept[2:]
    # The library tries again at most ten times a second.
    time.sleep(0.15)
    Socket().close()
    return end


@situation
def barred() -> Socket:
    ends = pair()
    os.waitpid(fork(lambda: ends[0].setsockopt(socket.SOL_SOCKET, SO_TXTIME, struct.pack("iI", 1, 0))), 0)
    return chat(ends)[0]


@situation
def proxy_socket() -> Socket:
    near, far = chat(pair())
    far.send(b"unread")
    for mark in (2, 1):
        near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
    near.shutdown(socket.SHUT_WR)
    near.recv(6, socket.MSG_WAITALL)
    for _ in range(4 * BUSY):
        far.send(b"x")
        near.recv(1)
        time.sleep(0)
    return near


def generate_system_call() -> Callable[..., int]:
    """The result takes three arguments and then the number. No scan sees such code."""
    on_arm, on_x86 = "e80303aa010000d4c0035fd6", "89c80f05c3"
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(bytes.fromhex(on_arm if IS_ARM else on_x86))
    kept.append(page)
    word = ctypes.c_long
    function = ctypes.CFUNCTYPE(word, word, ctypes.c_char_p, word, word)
    return function(ctypes.addressof(ctypes.c_char.from_buffer(page)))


@situation
def partly_unseen() -> Socket:
    ends = pair()
    generate_system_call()(ends[0].fileno(), b"x", 1, CALLS["write"][IS_ARM])
    ends[1].recv(1)
    return chat(ends)[0]


@situation
def wholly_unseen() -> Socket:
    (near, far), byte, call = pair(), ctypes.create_string_buffer(1), generate_system_call()
    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(5000):
        call(near.fileno(), byte, 1, CALLS["write"][IS_ARM])
        call(far.fileno(), byte, 1, CALLS["read"][IS_ARM])
    return near


@situation
def inline_calls() -> Socket:
    near = chat(pair())[0]
    ctypes.CDLL("liburing.so.2")
    return near


@situation
def polling_thread() -> Socket:
    near, parameters = chat(pair())[0], ctypes.create_string_buffer(120)
    struct.pack_into("I", parameters, 8, IORING_SETUP_SQPOLL)
    assert LIBC.syscall(IO_URING_SETUP, 1, parameters) >= 0
    return near


@situation
def unshared() -> Socket:
    near = chat(pair())[0]
    threading.Thread(target=LIBC.unshare, args=[CLONE_FILES]).start()
    return near


@situation
def one_call() -> Socket:
    near = pair()[0]
    near.setblocking(False)
    with suppress(BlockingIOError):
        near.recv(1)
    return near


@situation
def waited_for_in_the_kernel() -> Socket:
    near, far = pair()
    threading.Thread(target=near.recv, args=[1], daemon=True).start()
    time.sleep(0.1)
    for _ in range(BUSY):
        near.send(b"x")
        far.recv(1)
    return near


@situation
def registered_before_connecting() -> Socket:
    listener, end, poller = listen(), Socket(), select.epoll()
    end.setblocking(False)
    poller.register(end, select.EPOLLIN)
    end.connect_ex(listener.getsockname())
    far = listener.accept()[0]
    far.send(b"x")
    assert poller.poll(20) == [(end.fileno(), select.EPOLLIN)]
    assert end.recv(1) == b"x" and not poller.poll(0)
    kept.append(far)
    end.setblocking(True)
    return chat((end, far))[0]


def main() -> None:
    if sys.argv[1] == "echo":
        return echo(int(sys.argv[2]))
    subject = SITUATIONS[sys.argv[1]]()
    print(os.fstat(subject.fileno()).st_ino, flush=True)
    if "exit" not in sys.argv[2:]:
        signal.pause()


main()
