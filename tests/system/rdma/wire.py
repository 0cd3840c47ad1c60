#!/usr/bin/env python3
"""Usage: wire.py FOLDER. An Ethernet cable between the two guests that connect to the socket FOLDER/wire.

It obeys the JSON object in FOLDER/rules, which may change at any time: `loss` and `roce_loss` are the shares of all
frames and of RoCE's that it drops, and `delay` is in seconds, each way. It keeps its counts in FOLDER/counts.
"""

import asyncio
import collections
import json
import random
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
IPV4, UDP, ROCE_PORT = b"\x08\x00", 17, (4791).to_bytes(2, "big")
CONNECTION_MANAGER = b"\0\0\1"  # the queue pair that its packets go to

rules = {}
counts = collections.Counter()
chance = random.Random(1)
guests = []


def passes(frame):
    is_roce = frame[12:14] == IPV4 and frame[23] == UDP and frame[36:38] == ROCE_PORT
    kind = "roce" if is_roce else "other"
    if chance.random() < max(rules.get("loss", 0), rules.get(f"{kind}_loss", 0)):
        counts[f"{kind}_dropped"] += 1
        return False
    counts[kind] += 1
    counts[f"{kind}_bytes"] += len(frame)
    if is_roce and frame[47:50] != CONNECTION_MANAGER:
        counts[f"roce_class_{frame[15] & ~3}"] += 1
    return True


async def deliver(queue, sender):
    while True:
        due, packet = await queue.get()
        if due > time.monotonic():
            await asyncio.sleep(due - time.monotonic())
        for guest in guests:
            if guest is not sender:
                guest.write(packet)


async def carry(reader, writer):
    """QEMU puts its length before each frame."""
    queue = asyncio.Queue()
    delivery = asyncio.create_task(deliver(queue, writer))
    guests.append(writer)
    try:
        while True:
            length = await reader.readexactly(4)
            frame = await reader.readexactly(int.from_bytes(length, "big"))
            if passes(frame):
                queue.put_nowait((time.monotonic() + rules.get("delay", 0), length + frame))
    except (asyncio.IncompleteReadError, ConnectionError):
        guests.remove(writer)
        delivery.cancel()


async def main():
    global rules
    await asyncio.start_unix_server(carry, FOLDER / "wire")
    while True:
        rules = json.loads((FOLDER / "rules").read_text())
        (FOLDER / "counts.new").write_text(json.dumps(counts))
        (FOLDER / "counts.new").replace(FOLDER / "counts")
        await asyncio.sleep(0.1)


asyncio.run(main())
