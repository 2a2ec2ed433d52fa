"""`train --meet` and GossipTrainer, on real processes that come and go."""

import contextlib
import json
import re
from itertools import chain

import pytest
import torch

from come_and_go import EXAMPLES, STEPS, Job, train, with_trainer

pytestmark = pytest.mark.any_mpi


@pytest.fixture
def job(tmp_path):
    with contextlib.closing(Job(tmp_path)) as job:
        yield job


def trainer_of(job, *common):
    flags = ["--meet", job.address, "--batch-size", "8", "--eval-every", "20", "--lr-schedule", "cosine"]
    return lambda *own: job.start(train, *flags, "--steps", str(STEPS), "--out", "run", *common, *own)


def seen(rank, steps):
    rank.take_steps(2)  # in which it hears of the latest change
    return set(chain(*rank.take_steps(steps)))


def number(pattern, rank):
    return int(re.search(pattern, rank.output)[1])


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_ranks_die_and_join_and_end_with_one_model(job, tmp_path):
    start = trainer_of(job, "--algorithm", "mean", "--algorithm-option", "period=4", "--overlap")
    first, second = start(), start()
    halves = seen(first, 8), seen(second, 8)
    assert len(halves[0]) == len(halves[1]) == EXAMPLES / 2 and not halves[0] & halves[1]

    first.process.kill()
    second.wait_for(lambda: "on 1 rank" in second.output)
    assert len(seen(second, 16)) == EXAMPLES
    stranger, newcomer = start("--lr", "0.5", "--out", "other"), start("--out", "empty")
    assert stranger.end() == 2 and re.search(r"--lr.*0\.5", stranger.output), stranger.output
    assert not seen(newcomer, 8) & seen(second, 8)
    assert number(r"from step (\d+)", newcomer) > 40
    newcomer.take_steps(20)
    job.hurry()
    assert (second.end(), newcomer.end()) == (0, 0)

    survivor = tmp_path / re.search(r"output +(\S+)", second.output)[1]
    models = [torch.load(folder / "model.pt") for folder in (survivor, tmp_path / "empty")]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert [models[0]["weight"].item(), models[0]["bias"].item()] == pytest.approx([2, 1], abs=0.01)
    history, newcomers = lines(survivor), lines(tmp_path / "empty")
    assert [line["step"] for line in history] == list(range(20, STEPS + 1, 20))
    assert {line["ranks"] for line in history} == {1, 2}
    assert newcomers[0] == history[0] and newcomers[-1]["train_loss"] == history[-1]["train_loss"]

    again = start("--out", "empty")
    assert again.end() == 0 and "has finished" in again.output


def test_sigterm_saves_and_the_newest_checkpoint_restarts_the_job(job):
    start = trainer_of(job, "--algorithm", "diloco", "--algorithm-option", "period=4")
    early, late = start("--out", "early"), start("--out", "late")
    for rank in (early, late):
        rank.take_steps(15)
        rank.process.terminate()
        assert rank.end() == 75, rank.output
    older, newest = (number(r"stopped after step (\d+)", rank) for rank in (early, late))
    assert older < newest

    waiting = start("--out", "empty")
    waiting.wait_for(lambda: "wait" in waiting.output)
    waiting.process.terminate()
    assert waiting.end() == 75

    for rank in (start("--out", "early"), start("--out", "late")):
        rank.take_steps(1)
        assert number(r"from step (\d+)", rank) == newest


def test_sigterm_saves_also_while_a_rank_waits_for_the_meeting_point(job, tmp_path):
    start = trainer_of(job, "--algorithm", "mean", "--algorithm-option", "period=4", "--overlap")
    first, second = start("--out", "first"), start("--out", "second")
    second.take_steps(5)
    job.kill_point()
    first.process.kill()
    second.wait_for(lambda: "waiting for the meeting point" in second.output)
    second.process.terminate()
    assert second.end() == 75, second.output
    step = number(r"stopped after step (\d+)", second)
    assert (tmp_path / f"second/checkpoints/step-{step:08d}/checkpoint.json").exists()


def test_gossip_trainer_takes_newcomers_and_restarts_from_one_checkpoint(job, tmp_path):
    first = job.start(with_trainer, job.address, "first")
    first.take_steps(10)
    first.process.terminate()
    assert first.end() == 143
    (checkpoint,) = tmp_path.glob("first/checkpoint-*")

    ranks = [job.start(with_trainer, job.address, "first")]
    ranks[0].take_steps(2)
    assert checkpoint.name == f"checkpoint-{ranks[0].notes('step')[0] - 1}"
    ranks.append(job.start(with_trainer, job.address, "first"))
    assert not seen(ranks[1], 8) & seen(ranks[0], 8)
    job.hurry()
    assert [rank.end() for rank in ranks] == [0, 0], ranks[1].output

    taken = ranks[1].notes("step")
    assert taken[0] > 10 and taken == list(range(taken[0], STEPS + 1))
    assert ranks[1].notes("lr") == pytest.approx([0.1 * (1 - step / STEPS) for step in taken])
    assert ranks[0].notes("model") == ranks[1].notes("model") == [pytest.approx([2, 1], abs=0.01)]
    assert (tmp_path / f"first/extra-1/checkpoint-{STEPS}").is_dir()


def test_machines_may_bring_different_token_files(job, tmp_path):
    ranks = []
    for name, tokens in (("few", 300), ("many", 2000)):
        (tmp_path / name).mkdir()
        for file, count in (("val.bin", 200), (f"train-{name}.bin", tokens)):
            (torch.arange(count) * 7 % 40).numpy().astype("<u2").tofile(tmp_path / name / file)
        flags = f"--meet {job.address} --dataset {name} --out {name}-run --steps 24 --eval-every 12"
        flags += " --task language --task-option vocab=40 --task-option context=8 --batch-size 4"
        flags += " --optimizer adamw --lr-schedule cosine --traffic 0.2"
        ranks.append(job.start(train, *flags.split()))
    assert [rank.end() for rank in ranks] == [0, 0], [rank.output for rank in ranks]
    models = [torch.load(tmp_path / f"{name}-run/model.pt") for name in ("few", "many")]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert [line["ranks"] for line in lines(tmp_path / "few-run")] == [2, 2]
