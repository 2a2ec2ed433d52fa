"""Cables that delay packets, for test hosts on a kernel that has no netem.

`python cables.py DELAYS` takes a JSON matrix of one-way delays in seconds. For each host i it makes the TAP
devices `plug<i>`, for the host, and `port<i>`, for the switch, and carries frames between them until its
input closes. A frame is delayed once, on its way from a host.
"""

import fcntl
import heapq
import itertools
import json
import os
import select
import struct
import sys
import time
from contextlib import suppress

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
_IPV4, _LAST_BYTE_OF_TARGET = b"\x08\x00", 33


def tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return descriptor


def main() -> None:
    delays = json.loads(sys.argv[1])
    # Each end's other end, and the delays of what enters there by the number that ends an address.
    ends: dict[int, tuple[int, dict[int, float]]] = {}
    for index, row in enumerate(delays):
        plug, port = tap(f"plug{index}"), tap(f"port{index}")
        ends[plug], ends[port] = (port, dict(enumerate(row, start=1))), (plug, {})
    with suppress(PermissionError):
        os.nice(-10)  # busy ranks would otherwise add to the delay
    print("up", flush=True)

    flying: list[tuple[float, int, int, bytes]] = []
    order = itertools.count()
    while True:
        patience = max(0.0, flying[0][0] - time.monotonic()) if flying else None
        for end in select.select([sys.stdin.fileno(), *ends], [], [], patience)[0]:
            if end not in ends:
                return
            frame, (other, by_target) = os.read(end, 2**16), ends[end]
            delay = by_target.get(frame[_LAST_BYTE_OF_TARGET], 0) if frame[12:14] == _IPV4 else 0
            heapq.heappush(flying, (time.monotonic() + delay, next(order), other, frame))
        while flying and flying[0][0] <= time.monotonic():
            with suppress(OSError):  # a device that is down loses the frame
                os.write(*heapq.heappop(flying)[2:])


if __name__ == "__main__":
    main()
