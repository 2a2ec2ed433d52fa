"""The test hosts give a pair the rate and the delay that were asked for."""

import json
import subprocess

import pytest

from benchmarks.common.hosts import Hosts, Link, unavailable

pytestmark = pytest.mark.openmpi

SENDER = """
import contextlib, socket, sys
with socket.create_server((sys.argv[1], 7000)) as server, contextlib.suppress(ConnectionError):
    print(flush=True)
    connection, _ = server.accept()
    for _ in range(5):
        connection.send(connection.recv(1))
    while True:
        connection.sendall(bytes(2**16))
"""
RECEIVER = """
import json, socket, sys, time
connection, trips, marks = socket.create_connection((sys.argv[1], 7000)), [], []
for _ in range(5):
    start = time.monotonic()
    connection.send(b"?"), connection.recv(1)
    trips.append(time.monotonic() - start)
for _ in range(5):
    end = time.monotonic() + 0.25
    while time.monotonic() < end:
        connection.recv(2**20)
    received = next(int(line.split()[1]) for line in open("/proc/self/net/dev") if "eth0" in line)
    marks.append((time.monotonic(), received))
rates = sorted(8e-6 * (b - a) / (t - s) for (s, a), (t, b) in zip(marks, marks[1:]))
print(json.dumps([1000 * min(trips), rates[-2]]))
"""


def trip_ms_and_mbit(hosts, source, target):
    address = hosts.addresses[source]
    with subprocess.Popen(hosts.python(source, "-c", SENDER, address), stdout=subprocess.PIPE) as sender:
        try:
            sender.stdout.readline()
            return json.loads(
                subprocess.check_output(hosts.python(target, "-c", RECEIVER, address), timeout=30)
            )
        finally:
            sender.kill()


def test_a_pair_has_its_own_rate_and_delay_within_its_hosts_rates():
    if reason := unavailable():
        pytest.skip(reason)
    pairs = {(0, 1): Link("4mbit", delay_ms=30), (0, 2): Link("50mbit")}
    with Hosts(3, ["20mbit", "20mbit", "2mbit"], "4kb", pairs=pairs) as hosts:
        trip_ms, mbit = trip_ms_and_mbit(hosts, 1, 0)
        assert 60 <= trip_ms < 90 and mbit == pytest.approx(4, rel=0.25)
        trip_ms, mbit = trip_ms_and_mbit(hosts, 0, 2)
        assert trip_ms < 30 and mbit == pytest.approx(2, rel=0.25)
