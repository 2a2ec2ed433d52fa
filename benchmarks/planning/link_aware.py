"""The link-aware schedule on unequal links: disagreement in equal time, and modelled time to an accuracy.

Nothing here is timed. Both parts are dense simulations of the product's schedules, in one process. The second
runs on each network file that is given: a graph whose edges have `bandwidth_mbit` and `latency_ms`, or else
a `distance` in km and perhaps a `capacity` in bit/s.
"""

import argparse
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np

from benchmarks.common.reporting import Row, publish, table
from benchmarks.planning.dense_training import Images, Setting, Talk, train
from decentsgd.graph_manager import Round, Schedule, build_schedule, load_graph
from decentsgd.graph_manager.analysis.pace import rounds_to_mix

MESSAGE_BYTES = 10**7
RESNET_18_BYTES, STEP_S = 4 * 11_689_512, 0.025
SPEEDS, ODDS = (100, 1000, 10_000), (2, 5, 3)
OURS = "link-aware"
METHODS = OURS, "planned", "MATCHA", "one-way ring", "two-way ring", "DiLoCo"


def edge_times(graph: nx.Graph, message_bytes: float) -> np.ndarray:
    times = np.full((len(graph), len(graph)), np.inf)
    for u, v, link in graph.edges(data=True):
        times[u, v] = times[v, u] = link["latency_ms"] / 1e3 + 8e-6 * message_bytes / link["bandwidth_mbit"]
    return times


def dense(round_: Round, times: np.ndarray) -> tuple[np.ndarray, float]:
    """Its matrix, and its time: that of the rank whose messages take the longest, one after another."""
    matrix, busy = np.eye(len(times)), np.zeros(len(times))
    for source, target, weight in round_.arcs:
        matrix[target, source] += weight
        matrix[target, target] -= weight
        busy[source] += times[source, target]
    return matrix, float(busy.max())


def talk_of(schedule: Schedule, times: np.ndarray) -> Callable[[int], Talk | None]:
    of_round = functools.cache(lambda round_: dense(round_, times))

    @functools.lru_cache(4096)
    def of_rounds(rounds: tuple[Round, ...]) -> Talk:
        matrices, seconds = zip(*map(of_round, reversed(rounds)), strict=True)
        return Talk(functools.reduce(np.matmul, matrices), sum(seconds), len(rounds))

    return lambda t: of_rounds(tuple(rounds)) if (rounds := schedule.rounds_at(t)) else None


def settled(schedule: Schedule, times: np.ndarray) -> tuple[float, float]:
    """The disagreement and the seconds a step, once twice as many steps no longer change the former."""
    size, talk_at = len(times), talk_of(schedule, times)
    centre, covariance, before, start = np.eye(size) - 1 / size, np.zeros((size, size)), 0.0, 0
    for stop in (240 * 2**k for k in itertools.count()):
        total = seconds = 0.0
        for talk in map(talk_at, range(start, stop)):
            covariance = covariance + centre
            if talk:
                covariance, seconds = talk.matrix @ covariance @ talk.matrix.T, seconds + talk.seconds
            total += np.trace(covariance) / size
        now = total / (stop - start)
        if abs(now - before) <= 0.02 * now + 1e-9 and stop > 500:
            return now, seconds / (stop - start)
        before, start = now, stop
    raise AssertionError


def sparse_graphs() -> dict[str, nx.Graph]:
    return {
        "Florentine families (15)": nx.florentine_families_graph(),
        "graph2 (16)": load_graph("graph2"),
        "binary tree (31)": nx.balanced_tree(2, 4),
        "ring (32)": load_graph("ring", 32),
        "random, degree 4 (32)": load_graph("regular:4", 32),
        "karate club (34)": nx.karate_club_graph(),
        "random, degree 3 (64)": load_graph("regular:3", 64),
        "torus (64)": load_graph("torus", 64),
    }


def disagreement(draws: int) -> None:
    rows, lines = [], []
    for name, source in sparse_graphs().items():
        graph = load_graph(source)
        planned = build_schedule(graph, "planned", budget=0.1)
        for draw in range(draws):
            generator = random.Random(draw)
            for _, _, link in graph.edges(data=True):
                link.update(bandwidth_mbit=generator.choices(SPEEDS, ODDS)[0], latency_ms=0)
            times = edge_times(graph, MESSAGE_BYTES)
            theirs, seconds = settled(planned, times)
            ours, spent = settled(
                build_schedule(graph, OURS, seconds=seconds, message_bytes=MESSAGE_BYTES), times
            )
            rows.append({"graph": name, "draw": draw, "seconds": seconds, "planned": theirs, OURS: ours})
            rows[-1] |= {"ratio": theirs / ours, "time": spent / seconds}
        own = rows[-draws:]
        lines.append(
            [name, *(", ".join(f"{row[key]:.3g}" for row in own) for key in ("planned", OURS, "ratio"))]
        )
        print(*lines[-1], sep="  |  ", flush=True)
    ratios = [row["ratio"] for row in rows]
    remark = (
        f"A figure for each draw of the links. The least ratio is {min(ratios):.2f} and the median "
        f"{statistics.median(ratios):.1f}. The seconds a step differ by at most "
        f"{max(abs(row['time'] - 1) for row in rows):.1%}."
    )
    text = table(["graph", "planned", OURS, "ratio"], lines)
    publish("links_disagreement", "Steady disagreement in equal time", [text, remark], rows)


def read_network(path: str) -> nx.Graph:
    """Latency from distance is the fit of Marfoq et al. (2020), and an unknown capacity is 1 Gbit/s."""
    if path.endswith(".gml"):
        graph = nx.read_gml(path)
        for _, _, link in graph.edges(data=True):
            link.setdefault("bandwidth_mbit", link.get("capacity", 1e9) / 1e6)
            link.setdefault("latency_ms", 0.0085 * link.get("distance", 0) + 4)
        return load_graph(graph)
    return load_graph(path)


def best_ring(graph: nx.Graph, message_bytes: float) -> tuple[list[int], float]:
    """An order of the ranks, and its slowest hop. A hop takes its best path, and hops never share a link."""
    size = len(graph)
    hops = np.full((size, size), np.inf)
    for speed in {speed for _, _, speed in graph.edges(data="bandwidth_mbit")}:
        wide = graph.copy()
        wide.remove_edges_from([(u, v) for u, v, own in graph.edges(data="bandwidth_mbit") if own < speed])
        latencies = nx.floyd_warshall_numpy(wide, range(size), weight="latency_ms")
        hops = np.minimum(hops, latencies / 1e3 + 8e-6 * message_bytes / speed)
    cost, rings = ((hops / hops.max()) ** 16).tolist(), []  # a sum of these goes by its largest term
    for seed in range(20):  # 2-opt from random starts
        ring, improved = random.Random(seed).sample(range(size), size), True
        while improved:
            improved = False
            for i, j in itertools.combinations(range(size), 2):
                a, b, c, d = ring[i], ring[i + 1], ring[j], ring[(j + 1) % size]
                if cost[a][c] + cost[b][d] < (1 - 1e-9) * (cost[a][b] + cost[c][d]):
                    ring[i + 1 : j + 1], improved = ring[j:i:-1], True
        rings.append((ring, float(hops[ring, np.roll(ring, 1)].max())))
    return min(rings, key=lambda each: each[1])


@dataclass(frozen=True)
class Mixing:
    """A method at one pace. An outer step follows each `cycle` of rounds."""

    talk_at: Callable[[int], Talk | None]
    cycle: int


def methods(graph: nx.Graph) -> dict[str, Callable[[float], Mixing]]:
    """Each from the seconds a step that it should spend. It is charged what its rounds then take."""
    size, times = len(graph), edge_times(graph, RESNET_18_BYTES)

    def of(schedule: Schedule) -> Mixing:
        return Mixing(talk_of(schedule, times), rounds_to_mix(schedule))

    def by_budget(name: str) -> Callable[[float], Mixing]:
        talk_at = talk_of(build_schedule(graph, name, budget=0.02), times)
        full = sum(talk.seconds for t in range(1000) if (talk := talk_at(t))) / 1000 / 0.02
        return lambda seconds: of(build_schedule(graph, name, budget=min(1, seconds / full)))

    def repeating(talk: Talk, cycle: int) -> Callable[[float], Mixing]:
        def at_pace(seconds: float) -> Mixing:
            rate = min(1, seconds / talk.seconds)
            return Mixing(lambda t: talk if int((t + 1) * rate) > int(t * rate) else None, cycle)

        return at_pace

    ring, hop_s = best_ring(graph, RESNET_18_BYTES)
    onward = np.eye(size) / 2
    onward[ring, np.roll(ring, 1)] = 0.5
    all_reduce_s = 2 * (size - 1) * best_ring(graph, RESNET_18_BYTES / size)[1]
    print(f"a round of the ring takes {hop_s:.3g} s, and an all-reduce {all_reduce_s:.3g} s", flush=True)

    def two_way(seconds: float) -> Mixing:
        """The planned schedule on that ring. Its budget is a share of the ring's two or three matchings."""
        budget = min(1, seconds / hop_s / (2 + size % 2))
        schedule = build_schedule(nx.cycle_graph(ring), "planned", budget=budget)
        return Mixing(talk_of(schedule, np.full((size, size), hop_s)), size // 2)

    all_methods = {
        OURS: lambda seconds: of(build_schedule(graph, OURS, seconds=seconds, message_bytes=RESNET_18_BYTES)),
        "planned": by_budget("planned"),
        "MATCHA": by_budget("matcha"),
        "one-way ring": repeating(Talk(onward, hop_s, 1), size // 2),
        "two-way ring": two_way,
        "DiLoCo": repeating(Talk(np.full((size, size), 1 / size), all_reduce_s, 1), 1),
    }
    return {name: functools.cache(method) for name, method in all_methods.items()}


#: Every method is tuned on these axes. So DiLoCo too may correct drift, which its paper does not.
AXES = {
    "seconds": [STEP_S * 2**k for k in range(-3, 7)],
    "lr": [0.1 * 2**k for k in range(-4, 4)],
    "momentum": [0.0, 0.4, 0.6, 0.8, 0.9],
    "drift": [0.0, 0.05, 0.15, 0.4],
}
#: The walk begins at the best of these, since some methods diverge with momentum or with drift correction.
STARTS = (3, 5, 2, 1), (4, 4, 2, 0), (5, 3, 0, 0)


def neighbours(point: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for axis, values in enumerate(AXES.values()):
        for index in point[axis] + 1, point[axis] - 1:
            if 0 <= index < len(values):
                yield (*point[:axis], index, *point[axis + 1 :])


def best_settings(total: Callable[[Sequence[int], float], float]) -> tuple[int, ...]:
    """Walks downhill on the axes. `total` may give up at the bound that it is given."""
    best, least, seen = STARTS[0], math.inf, set()
    while point := next((each for each in (*STARTS, *neighbours(best)) if each not in seen), None):
        seen.add(point)
        if (seconds := total(point, least)) < least:
            best, least = point, seconds
    return best


def summed_up(times: Sequence[float]) -> str:
    reached = [each for each in times if each < math.inf]
    missed = f" ({len(times) - len(reached)} never)" * (len(reached) < len(times))
    if len(reached) < 2:
        return "".join(f"{each:.1f}" for each in reached) + missed
    return f"{statistics.mean(reached):.1f} ± {statistics.stdev(reached) / len(reached) ** 0.5:.1f}{missed}"


def race(paths: Sequence[str], images: Images, accuracy: float, seeds: int, names: Sequence[str]) -> None:
    rows, lines = [], []
    for path in paths:
        graph = read_network(path)
        for name, method in methods(graph).items():
            if names and name not in names:
                continue
            row = {"network": Path(path).stem, "ranks": len(graph), "method": name}
            rows.append(row := row | contest(method, images, len(graph), accuracy, seeds))
            settings = (f"{row[key]:.3g}" for key in AXES)
            lines.append([f"{row['network']} ({len(graph)})", name, summed_up(row["times"]), *settings])
            print(*lines[-1], sep="  |  ", flush=True)
    header = ["network", "method", f"seconds to {accuracy:g} %", "seconds a step", *list(AXES)[1:]]
    remark = f"The mean of {seeds} seeds and its standard error. Tuning used two others."
    publish("links_race", "Modelled time to an accuracy", [table(header, lines), remark], rows)


def contest(
    method: Callable[[float], Mixing], images: Images, ranks: int, accuracy: float, seeds: int
) -> Row:
    def values(point: Sequence[int]) -> dict[str, float]:
        return {name: axis[index] for (name, axis), index in zip(AXES.items(), point, strict=True)}

    def run(point: Sequence[int], seed: int, bound: float = math.inf) -> float:
        seconds, *rest = values(point).values()
        mixing = method(seconds)
        setting = Setting(*rest, mixing.cycle, STEP_S)
        return train(images, ranks, mixing.talk_at, setting, accuracy, seed, bound)

    def total(point: Sequence[int], bound: float) -> float:
        first = run(point, 100, 0.7 * bound)
        return first + run(point, 101, bound - first) if first < math.inf else first

    best = best_settings(total)
    return values(best) | {"times": [run(best, seed) for seed in range(seeds)]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("networks", nargs="*", metavar="FILE")
    parser.add_argument("--only", choices=["disagreement", "race"])
    parser.add_argument("--method", action="append", choices=METHODS, help="race only these")
    parser.add_argument("--draws", type=int, default=3, help="of the links' speeds, for each graph")
    parser.add_argument("--accuracy", type=float, default=80, help="in percent")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--data-root")
    options = parser.parse_args()
    if options.only == "race" and not options.networks:
        parser.error("the race needs one or more network files")
    if options.only != "race":
        disagreement(options.draws)
    if options.only != "disagreement" and options.networks:
        race(
            options.networks,
            Images(options.dataset, options.data_root),
            options.accuracy,
            options.seeds,
            options.method,
        )
