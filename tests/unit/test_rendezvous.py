"""Ranks find each other in a store that earlier attempts have used, and no store listens everywhere."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from decentsgd import InputError, PeerTimeout
from decentsgd.comm import environment
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.torch_dist import rendezvous


def listening_on(port):
    """The addresses, from the kernel's own tables."""
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    found = [row[1][:-5] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"]
    return [socket.inet_ntoa(bytes.fromhex(each)[::-1]) if len(each) == 8 else each for each in found]


def test_each_restart_meets_in_a_fresh_part_of_the_store_whoever_comes_first():
    store = dist.HashStore()

    def arrive(rank, size, late):
        time.sleep(0.05 * (rank == late))
        fresh, hosts = rendezvous.meet(store, rank, size, 60)
        assert len(hosts) == size
        return fresh.add("arrivals", 1)

    for size, late in (3, 0), (3, 2), (2, 1), (4, 0):
        with ThreadPoolExecutor(size) as ranks:
            counts = ranks.map(arrive, range(size), [size] * size, [late] * size)
            assert sorted(counts) == list(range(1, size + 1))
        with pytest.raises(PeerTimeout, match=r"rank 0 waited 0\.03 s for rank 1 at start-up"):
            rendezvous.meet(store, 0, 2, 0.03)  # an attempt that fails half way


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
def test_the_store_at_master_addr_listens_only_there(monkeypatch, name):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for variable, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": name, "MASTER_PORT": port}.items():
        monkeypatch.setenv(variable, str(value))
    store, *place = rendezvous.store_from_environment(60)
    assert (place, store.add("count", 1), listening_on(port)) == ([0, 1], 1, ["127.0.0.1"])


@pytest.mark.virtual(2)
def test_a_store_for_several_hosts_listens_on_the_address_that_they_know(comm, monkeypatch):
    """127.0.0.2 plays the host's outer address, and 127.0.1.1 is what Debian calls its own host."""
    ranks, known = Agreement(comm), ["127.0.1.1"]
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(rendezvous, "_is_loopback", lambda address: address == "127.0.1.1")
    monkeypatch.setattr(rendezvous, "_resolve", lambda name: known)
    with pytest.raises(InputError, match="set GLOO_SOCKET_IFNAME"):
        rendezvous.open_store(ranks, "gloo", one_host=False)
    ranks.barrier("")
    known.append("127.0.0.2")
    store = rendezvous.open_store(ranks, "gloo", one_host=False)
    assert listening_on(store.port) == ["127.0.0.2"]
    ranks.barrier("")


def test_machines_with_one_name_differ_by_their_boot(monkeypatch):
    before = environment.host_identity()
    monkeypatch.setattr(Path, "read_text", lambda path: "another boot")
    assert environment.host_identity() != before
