import itertools

import pytest

from decentsgd.pipeline.schedules import forward_only, gpipe, one_f_one_b

GRIDS = list(itertools.product(range(1, 7), range(1, 10)))


def spelled(actions):
    return " ".join(f"{direction[0].upper()}{index}" for direction, index in actions)


def finishing_time(schedule, stages, microbatches):
    """Simulate passes that take one tick each; fail if the stages wait for each other for ever."""
    queues = [schedule(stage, stages, microbatches) for stage in range(stages)]
    done = set()
    for tick in itertools.count():
        if not any(queues):
            return tick
        ready = []
        for stage, queue in enumerate(queues):
            for direction, index in queue[:1]:
                source = stage - 1 if direction == "forward" else stage + 1
                arrived = not 0 <= source < stages or (source, direction, index) in done
                if arrived and (direction == "forward" or (stage, "forward", index) in done):
                    ready.append(stage)
        assert ready, "deadlock"
        done |= {(stage, *queues[stage].pop(0)) for stage in ready}


def test_known_orders():
    assert spelled(forward_only(1, 3, 2)) == "F0 F1"
    assert spelled(gpipe(1, 3, 2)) == "F0 F1 B0 B1"
    assert [spelled(one_f_one_b(stage, 3, 4)) for stage in range(3)] == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]


@pytest.mark.parametrize("schedule", [gpipe, one_f_one_b])
def test_every_pass_runs_once_and_the_bubble_is_the_least_possible(schedule):
    for stages, microbatches in GRIDS:
        passes = sorted(itertools.product(["forward", "backward"], range(microbatches)))
        assert all(sorted(schedule(stage, stages, microbatches)) == passes for stage in range(stages))
        assert finishing_time(schedule, stages, microbatches) == 2 * (microbatches + stages - 1)


def test_1f1b_holds_one_microbatch_for_each_stage_from_here_on():
    for stages, microbatches in GRIDS:
        for stage in range(stages):
            actions = one_f_one_b(stage, stages, microbatches)
            held = itertools.accumulate(1 if direction == "forward" else -1 for direction, _ in actions)
            assert max(held) == min(stages - stage, microbatches)
