"""echo.py server|client PORT, with asyncio. Four clients each send 2,500 messages of 4 KiB and check the echo."""

import asyncio
import os
import sys

PORT = int(sys.argv[2])


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def server():
    await (await asyncio.start_server(echo, "127.0.0.1", PORT)).serve_forever()


async def converse():
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    total = 0
    for count in range(2500):
        message = os.urandom(4096)
        writer.write(message)
        assert await reader.readexactly(len(message)) == message
        total += len(message)
        if count == 500:
            assert await (await asyncio.create_subprocess_exec("true")).wait() == 0
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()
    return total


async def client():
    print(sum(await asyncio.gather(*(converse() for _ in range(4)))), "bytes came back")


asyncio.run(server() if sys.argv[1] == "server" else client())
