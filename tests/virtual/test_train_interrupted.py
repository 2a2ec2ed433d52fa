"""Each method of `train` goes on from a stop signal as if there had been none."""

import pytest

import toys

METHODS = [
    "",
    "--graph ring --budget 0.3 --optimizer qgm --average-every 7 --lr-schedule cosine --warmup-epochs 1",
    "--graph star --schedule fixed --rotate 3 --algorithm leader --leader-every 3 --optimizer adam",
    "--graph ring --schedule matcha --budget 0.5 --algorithm choco --algorithm-option compressor=randk:0.3",
    "--schedule toys:Ring --algorithm toys:timid_leader --algorithm-option pull=0.2 --amp fp16",
    "--algorithm allreduce --accumulate 2 --batch-size 2",
    "--algorithm ring-allreduce",
    "--algorithm ps",
]


@pytest.mark.parametrize("flags", METHODS)
def test_a_resume_from_the_middle_of_an_epoch_is_bit_identical(tmp_path, flags):
    flags, out = ["--virtual", "4", "--batch-size", "3", *flags.split()], tmp_path / "resumed"
    straight = toys.train(None, tmp_path / "straight", *flags)
    with toys.signalling(3):
        toys.train(None, out, *flags, "--checkpoint-every", "3", expect=75)
    assert toys.manifest(toys.checkpoints(out)[-1])["step_in_epoch"] > 0
    assert not (out / "model.pt").exists()
    toys.assert_same_run(toys.train(None, out, *flags, "--resume"), straight)
