"""Has PostgreSQL reverse each line of the input, with psycopg's async connection on uvloop."""

import asyncio
import sys

import uvloop
from psycopg import AsyncConnection

TIMEOUT_SECONDS = 20


async def main() -> None:
    async with await AsyncConnection.connect(autocommit=True) as connection:
        for number, line in enumerate(sys.stdin.read().splitlines(), 1):
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    cursor = await connection.execute("SELECT reverse(%s)", [line])
            except TimeoutError:
                sys.exit(f"query {number} timed out")
            print(*(answer for (answer,) in await cursor.fetchall()))


uvloop.run(main())
