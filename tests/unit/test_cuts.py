import itertools
import random

import pytest

from decentsgd.cuts import best_cuts
from decentsgd.errors import InputError


def dearest_run(costs, boundaries, counts):
    edges = [0, *itertools.accumulate(counts)]
    return max(
        sum(costs[start:end]) + (boundaries[end - 1] if end < len(costs) else 0)
        for start, end in itertools.pairwise(edges)
    )


def every_balance(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield [end - start for start, end in itertools.pairwise([0, *cuts, layers])]


@pytest.mark.parametrize("boundary_scale", [0, 1, 10])
def test_no_other_cut_is_better(boundary_scale):
    rng = random.Random(boundary_scale)
    for _ in range(200):
        layers = rng.randint(1, 9)
        stages = rng.randint(1, layers)
        costs = [rng.choice([0, 1, rng.random(), 20 * rng.random()]) for _ in range(layers)]
        boundaries = [boundary_scale * rng.random() for _ in range(layers - 1)]
        counts = best_cuts(costs, stages, boundaries if boundary_scale else None)
        assert len(counts) == stages and sum(counts) == layers and min(counts) >= 1
        optimum = min(dearest_run(costs, boundaries, other) for other in every_balance(layers, stages))
        assert dearest_run(costs, boundaries, counts) == pytest.approx(optimum, abs=1e-12)


def test_stages_beside_a_dominant_layer_are_even():
    assert best_cuts([100, 1, 1, 1, 1, 1, 1], 4) == [1, 2, 2, 2]


def test_the_output_of_the_last_layer_is_never_charged():
    assert best_cuts([1, 1, 1, 1], 2, [0, 0, 0, 50]) == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], 3), "2 layers into 3 stages"),
        (([1, 1], 0), "2 layers into 0 stages"),
        (([1, 1, 1], 2, [1]), "2 boundaries"),
        (([1, -1], 2), "not negative"),
        (([1, 1], 2, [float("nan")]), "finite"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        best_cuts(*arguments)
