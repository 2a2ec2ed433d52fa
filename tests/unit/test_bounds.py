"""What `train` says bounds a run, for given times."""

import re

import pytest

from decentsgd.training.job.bounds import Bound, Usage, advice, explain, judge, judge_alone, padded
from decentsgd.training.options.resolved import Options

MEAN = Options(algorithm="mean", traffic=0.01)
EVERYTHING = {"overlap", "wire", "traffic"}


def waiting(*seconds, latency=0.0, encoding=0.0):
    """Ranks that each took 10 s."""
    return {rank: Usage(10 - s - encoding, encoding, s, s, latency) for rank, s in enumerate(seconds)}


@pytest.mark.parametrize(
    ("usages", "more", "said"),
    [
        (waiting(1, 2, 0.1), {}, "compute"),
        (waiting(7, 0, 0, 0, 0), {}, "compute"),  # one fast rank does not make all others stragglers
        (waiting(1, 1, encoding=6), {}, "compute"),
        (waiting(7, 0.5, 6), {}, "rank 1"),
        (waiting(0.5, 4), {}, "rank 0"),
        (waiting(6, 0.2, 6, 0.1), {}, "ranks 1, 3"),
        (waiting(7, 0.5, 6, latency=5), {"crowded": True}, "rank 1"),
        (waiting(7, 5, 6, latency=0.5), {}, "the link"),
        (waiting(7, 5, 6, latency=4), {}, "latency"),
        (waiting(7, 5, 6, latency=4), {"crowded": True}, "compute"),
        (waiting(7, 0.5, 6), {"in_step": False}, "the ranks' meetings"),
        ({0: Usage(0, 0, 0), 1: Usage(0, 0, 0)}, {}, "compute"),
    ],
)
def test_the_verdict(usages, more, said):
    assert str(judge(usages, **more)) == said


def test_under_overlap_latency_is_weighed_against_whole_transfers_and_not_the_part_that_showed():
    assert judge(dict.fromkeys((0, 1), Usage(6, 0, 4, transfer=10, latency=3))).kind == "link"


def test_a_rank_that_knows_only_its_own_times_does_not_choose_between_a_peer_and_the_network():
    slow, waits = waiting(1, 7).values()
    assert str(judge_alone(slow, 3)) == "compute"
    assert str(judge_alone(waits, 3)) == "the network or rank 3"
    assert str(judge_alone(waits, -1)) == "the network or another rank"


def test_ranks_that_waited_between_steps_still_show_the_slow_one():
    usages = padded({4: Usage(3, 0, 0.1), 9: Usage(10, 0, 0.1)})
    assert judge(usages) == Bound("rank", pytest.approx(7.1 / 10.1), 0, (9,))


@pytest.mark.parametrize(
    ("bound", "flags"),
    [
        (Bound("compute", 0.1, 0.1), []),
        (Bound("compute", 0.1, 0.5), ["--traffic"]),
        (Bound("cores", 0.5, 0), []),
        (Bound("rank", 0.5, 0, (1,)), ["--async"]),
        (Bound("others", 0.5, 0, (1,)), ["--overlap", "--traffic"]),
        (Bound("link", 0.5, 0), ["--overlap", "--traffic"]),
        (Bound("latency", 0.5, 0), ["--overlap", "--traffic"]),
    ],
)
def test_the_last_words_name_the_bound_and_what_to_change(bound, flags):
    words = explain(bound, MEAN, EVERYTHING, 0.05)
    assert words.startswith(f"bound by {bound}: ") and re.findall(r"--\w+", words) == flags
    assert ("50 ms" in words) == (bound.kind == "latency")


def test_advice_offers_only_what_is_supported_not_in_use_and_of_help():
    def flags(options, supported=EVERYTHING, fewer_bits=True):
        return re.findall(r"--[\w-]+", advice(options, supported, fewer_bits))

    assert flags(Options()) == ["--overlap", "--wire", "--budget"]
    assert flags(Options(), fewer_bits=False) == ["--overlap", "--budget"]
    assert flags(Options(overlap=True), {"overlap"}) == ["--budget"]
    assert flags(Options(algorithm="diloco")) == ["--overlap", "--algorithm-option"]
    assert "--overlap" not in flags(Options(schedule="fixed"))
    assert "--budget 0.25" in advice(Options(budget=0.5), EVERYTHING, True)
    assert "--traffic 0.01" in advice(Options(algorithm="ddp"), (), True)
