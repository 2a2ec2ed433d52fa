"""What bounds a run, judged by where its ranks' time went, and what to change."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Literal, NamedTuple

from decentsgd.formatting import counted, name_ranks
from decentsgd.training.options.resolved import Options

MUCH = 0.25  # of the steps' time


class Usage(NamedTuple):
    """One rank's seconds in some steps. The first three add up to the steps' time."""

    compute: float
    encoding: float
    waiting: float
    #: How long its messages were under way, also beside the compute, and what their trips alone must take.
    transfer: float = 0.0
    latency: float = 0.0

    def since(self, before: Usage) -> Usage:
        return Usage(*(now - then for now, then in zip(self, before, strict=True)))

    def share(self, seconds: float) -> float:
        return seconds / ((self.compute + self.encoding + self.waiting) or 1)


class Bound(NamedTuple):
    kind: Literal["compute", "cores", "rank", "link", "latency", "meetings", "others"]
    #: The shares of the steps' time. Slow ranks are left out of them.
    waiting: float
    encoding: float
    #: Those that compute slowly, or that may.
    ranks: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.kind == "rank":
            return name_ranks(self.ranks)
        if self.kind == "others":
            return f"the network or {name_ranks(self.ranks) if self.ranks else 'another rank'}"
        return {"cores": "compute", "link": "the link", "meetings": "the ranks' meetings"}.get(
            self.kind, self.kind
        )


def padded(usages: Mapping[int, Usage]) -> dict[int, Usage]:
    """Ranks that step together take equally long. What one lacks, it has waited between steps."""
    longest = max(sum(usage[:3]) for usage in usages.values())
    return {
        rank: each._replace(waiting=longest - each.compute - each.encoding) for rank, each in usages.items()
    }


def judge(usages: Mapping[int, Usage], crowded: bool = False, in_step: bool = True) -> Bound:
    """`crowded`: all ranks are on one host, which has fewer cores. `in_step`: they take the same steps.

    A slow network makes all ranks wait. A rank that waits far less than the others holds them up.
    """
    shares = {rank: usage.share(usage.waiting) for rank, usage in usages.items()}
    encoding = fmean(usage.share(usage.encoding) for usage in usages.values())
    of_the_rest = fmean(sorted(shares.values())[1:] or shares.values())
    slow = tuple(rank for rank, share in shares.items() if share < of_the_rest / 2)
    if in_step and slow and of_the_rest > MUCH:
        return Bound("rank", fmean(shares[rank] for rank in shares if rank not in slow), encoding, slow)
    if (waiting := fmean(shares.values())) <= MUCH:
        return Bound("compute", waiting, encoding)
    if crowded or not in_step:
        return Bound("cores" if in_step else "meetings", waiting, encoding)
    if 2 * sum(usage.latency for usage in usages.values()) > sum(usage.transfer for usage in usages.values()):
        return Bound("latency", waiting, encoding)
    return Bound("link", waiting, encoding)


def judge_alone(usage: Usage, slowest_peer: int) -> Bound:
    """At a meeting point a rank knows only its own times, in which a slow peer looks like a slow network."""
    waiting, encoding = usage.share(usage.waiting), usage.share(usage.encoding)
    if waiting <= MUCH:
        return Bound("compute", waiting, encoding)
    return Bound("others", waiting, encoding, (slowest_peer,) if slowest_peer >= 0 else ())


def explain(bound: Bound, options: Options, supported: Collection[str], latency_s: float) -> str:
    """`supported` are the options of Gossip that the run's rule takes."""
    waited = f"{bound.waiting:.0%} of the steps' time went to waiting for other ranks"
    if bound.kind == "compute" and bound.encoding > MUCH:
        rarer = "" if options.asynchronous else f"; try {_less_often(options)}"
        why = f"{bound.encoding:.0%} of the steps' time went to encoding and mixing{rarer}."
    elif bound.kind == "compute":
        why = f"{waited}, so a faster network would help little. Use faster devices, or more of them."
    elif bound.kind == "cores":
        why = f"{waited}, which share too few cores. Start fewer ranks on this host."
    elif bound.kind == "meetings":
        why = f"{waited}. Under --async they wait only to log, evaluate and save; try doing those less often."
    elif bound.kind == "rank":
        it = "it" if len(bound.ranks) == 1 else f"these {counted(len(bound.ranks), 'rank')}"
        why = (
            f"the others spent {bound.waiting:.0%} of their time waiting for {it} to compute, so sending "
            f"less would help little. Speed up or replace {it}, or try --async, where no rank waits."
        )
    elif bound.kind == "others":
        why = (
            f"{waited}. If another machine says that it is bound by compute, it holds the rest up; speed it "
            "up or stop it. If none does, and each rank has a core of its own, "
            f"try {advice(options, supported, fewer_bits=True)}."
        )
    elif bound.kind == "latency":
        why = (
            f"{waited}, and even a short message takes {1e3 * latency_s:.3g} ms, so fewer bits would help "
            f"little. Try {advice(options, supported, fewer_bits=False)}."
        )
    else:
        why = f"{waited}. Try {advice(options, supported, fewer_bits=True)}."
    return f"bound by {bound}: {why}"


def advice(options: Options, supported: Collection[str], fewer_bits: bool) -> str:
    """The options that would cut this run's waiting, among those that its rule supports."""
    if not (options.gossips or "traffic" in supported):
        return "--traffic 0.01 --overlap, without --algorithm"
    can_overlap = "overlap" in supported and options.schedule not in ("fixed", "matcha")  # they may diverge
    plain_gossip = options.gossips and not options.traffic
    ways = {
        "--overlap (exchange during compute)": can_overlap and not options.overlap,
        "--wire bf16 (half the bytes)": fewer_bits
        and plain_gossip
        and "wire" in supported
        and options.wire == "fp32",
        "a larger --average-every": options.average_every is not None and options.budget > 0,
        _less_often(options): True,
    }
    return " or ".join(way for way, helps in ways.items() if helps)


def _less_often(options: Options) -> str:
    if options.traffic:
        return "a smaller --traffic"
    if options.algorithm.endswith("allreduce"):
        return "--traffic 0.01, without --algorithm"
    if not options.gossips:
        return "a longer period, with --algorithm-option period=STEPS"
    if options.budget == 0:
        return "a larger --average-every"
    if options.algorithm == "exact-diffusion":
        return "a sparser --graph"
    return f"--budget {options.budget / 2:g} (talk half as often)"
