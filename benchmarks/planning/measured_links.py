"""What `python -m decentsgd.profile` finds on test hosts, beside the rates and delays that they were given.

Host 3 is behind a slow link, which its three pairs share. The other pairs have a rate and a delay each.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import networkx as nx

from benchmarks.common import reporting
from benchmarks.common.hosts import Hosts, Link, unavailable

SLOW_HOST, SLOW_MBIT = 3, 5
PAIRS = {(0, 1): (10, 50), (0, 2): (30, 5), (1, 2): (100, 20), (2, 3): (SLOW_MBIT, 10)}  # Mbit/s, ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--site-ranks", type=int, default=1, help="on each host; above 1, hosts are sites (1)"
    )
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(f"error: {reason}")
    rates = [f"{SLOW_MBIT}mbit" if host == SLOW_HOST else None for host in range(4)]
    pairs = {pair: Link(f"{mbit}mbit", delay_ms) for pair, (mbit, delay_ms) in PAIRS.items()}
    with Hosts(4, rates, pairs=pairs) as hosts, tempfile.TemporaryDirectory() as folder:
        flags = ["--out", f"{folder}/plan.json", *["--sites", "host"] * (options.site_ranks > 1)]
        start = time.monotonic()
        command = ["-m", "decentsgd.profile", "--device", "cpu", *flags]
        if hosts.run(command, 600, ranks_per_host=options.site_ranks, capture=False).returncode:
            sys.exit("error: profile failed")
        seconds, graph = time.monotonic() - start, nx.read_gml(Path(folder, "plan-links.gml"), "id")
    rows = []
    for u, v, found in graph.edges(data=True):
        mbit, delay_ms = PAIRS.get((u, v), (SLOW_MBIT, 0))
        rows.append({"hosts": f"{u} and {v}", "given_mbit": mbit, "given_ms": delay_ms, **found})
    keys = "hosts", "given_mbit", "bandwidth_mbit", "given_ms", "latency_ms"
    header = ["hosts", "Mbit/s given", "measured", "ms given", "measured"]
    paragraphs = [
        f"The rate given includes headers. The whole command took {seconds:.0f} s.",
        reporting.table(header, ([row[key] for key in keys] for row in rows)),
    ]
    reporting.publish("measured_links", "The links that profile measures", paragraphs, rows)


if __name__ == "__main__":
    main()
