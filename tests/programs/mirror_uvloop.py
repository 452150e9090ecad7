"""The asyncio mirror, on uvloop's event loop."""

import asyncio

import mirror
import uvloop

asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
mirror.main()
