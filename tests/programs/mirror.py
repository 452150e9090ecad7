"""The mirror of README.md, on asyncio."""

import asyncio
import sys
from asyncio import IncompleteReadError, StreamReader, StreamWriter
from contextlib import closing, suppress
from pathlib import Path

ROLE, PROTOCOL, PORT = sys.argv[1:]


def with_head(first_lines: bytes, body: bytes) -> bytes:
    return b"%s\r\nContent-Length: %d\r\n\r\n%s" % (first_lines, len(body), body)


async def read_body(reader: StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = head.lower().partition(b"content-length:")[2].split()[0]
    return await reader.readexactly(int(length))


async def answer(reader: StreamReader, writer: StreamWriter) -> None:
    with closing(writer), suppress(IncompleteReadError):
        while not reader.at_eof():
            if PROTOCOL == "echo":
                writer.write(await reader.read(1 << 16))
            else:
                writer.write(with_head(b"HTTP/1.1 200 OK", await read_body(reader)))
            await writer.drain()


async def exchange(reader: StreamReader, writer: StreamWriter, message: bytes) -> bytes:
    if PROTOCOL == "echo":
        writer.write(message)
        return await reader.readexactly(len(message))
    writer.write(with_head(b"POST / HTTP/1.1\r\nHost: localhost", message))
    return await read_body(reader)


async def converse(sent: bytes) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    returned: list[bytes] = []
    start = 0
    while start < len(sent):
        end = start + (1 << len(returned) % 17)
        returned.append(await exchange(reader, writer, sent[start:end]))
        start = end
    writer.close()
    await writer.wait_closed()
    return b"".join(returned)


async def serve() -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", PORT)
    await server.serve_forever()


async def call(sent: bytes) -> list[bytes]:
    return await asyncio.gather(*(converse(sent) for _ in range(3)))


def main() -> None:
    if ROLE == "server":
        asyncio.run(serve())
    else:
        for number, result in enumerate(asyncio.run(call(Path("sent").read_bytes()))):
            Path(f"returned-{number}").write_bytes(result)


if __name__ == "__main__":
    main()
