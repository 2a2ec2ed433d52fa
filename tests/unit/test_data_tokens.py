import io
import pickle
import tracemalloc

import numpy as np
import pytest

import decentsgd
from decentsgd import InputError
from decentsgd.comm.channel import Channel
from decentsgd.data.tokens import load_tokens
from decentsgd.training.job.batches import TokenDealer
from decentsgd.training.options.resolved import Options

RANDOM = np.random.default_rng(0).integers(50_000, size=5000)


def bare(tokens, dtype="<u2"):
    return np.asarray(tokens).astype(dtype).tobytes()


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(tokens), *[0] * 253], "<i4") + bare(tokens, dtype)


def npy(tokens, dtype="<u2"):
    np.save(stream := io.BytesIO(), np.asarray(tokens).astype(dtype))
    return stream.getvalue()


def folder_of(path, files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name).write_bytes(content)
    return str(path)


def everything(samples):
    """The tokens of all windows, end to end."""
    inputs, successors = next(samples.batches([range(len(samples))]))
    assert inputs[:, 1:].equal(successors[:, :-1])
    return [*inputs.flatten().tolist(), int(successors[-1, -1])]


def dealt(data, replicas, replica, epoch=0, start=0, **options):
    dealer = TokenDealer(data.train, Options(**{"batch_size": 3, **options}), range(replicas))
    deals = list(dealer.epoch(epoch, replica, start))
    assert len(deals) == dealer.steps - start
    return [
        row for x, _ in data.train.batches(b for deal in deals for b in deal.batches) for row in x.tolist()
    ]


@pytest.mark.parametrize(
    ("suffix", "write", "options", "vocabulary"),
    [
        ("bin", bare, {}, RANDOM.max() + 1),
        ("bin", lambda t: bare(t, "<u4"), {"width": 4, "vocabulary": 50_304}, 50_304),
        ("bin", lambda t: bare(t, "<i8"), {"width": 8}, RANDOM.max() + 1),
        ("bin", llm_c, {}, 50_257),
        ("BIN", lambda t: llm_c(t, 20240801, 7, "<u4"), {}, 128_256),
        ("npy", npy, {}, RANDOM.max() + 1),
        ("npy", lambda t: npy(t[None], ">i4"), {}, RANDOM.max() + 1),
    ],
)
def test_every_format_gives_its_tokens(tmp_path, suffix, write, options, vocabulary):
    files = {f"web_train_01.{suffix}": write(RANDOM[:4001]), f"web_val_00.{suffix}": write(RANDOM[4001:])}
    data = load_tokens(folder_of(tmp_path, files | {"input.txt": b"text"}), 8, test_tokens=800, **options)
    assert everything(data.train) == RANDOM[:4001].tolist()
    assert everything(data.test) == RANDOM[4001:4802].tolist()
    assert data.classes == vocabulary


def test_one_byte_tokens_may_be_zero_and_lie_in_a_short_file(tmp_path):
    files = {"train.bin": bare(RANDOM[:4001] % 65, "u1"), "val.bin": b"Some text. " * 50}
    data = load_tokens(folder_of(tmp_path, files), 8, width=1)
    assert everything(data.train) == (RANDOM[:4001] % 65).tolist()


def test_a_lone_file_keeps_its_end_for_the_test(tmp_path):
    data = load_tokens(f"{folder_of(tmp_path, {'val.bin': bare(range(1000))})}/val.bin", 11)
    assert (everything(data.train), everything(data.test)) == (list(range(892)), list(range(900, 1000)))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_nanogpts_meta_gives_the_vocabulary_without_running(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return pytest.fail, ("the pickle ran",)

    meta = pickle.dumps({"itos": {0: "a"}, "vocab_size": 65, "trap": Trap()}, protocol)
    assert (
        load_tokens(folder_of(tmp_path, {"train.bin": bare(RANDOM % 27), "meta.pkl": meta}), 8).classes == 65
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (bare(RANDOM, "<u4"), {}, "token_bytes=4"),
        (bare(RANDOM % 27, "<u4"), {"width": 2}, "token_bytes=4"),
        (bare(RANDOM * 2, "<u4"), {}, "token_bytes=4"),
        (bare(RANDOM * 2, "<i8"), {"width": 4}, "token_bytes=8"),
        (bare(RANDOM), {"width": 4}, "token_bytes=2"),
        (bare(RANDOM), {"width": 1}, "token_bytes=2"),
        (b"Some text. " * 500, {}, "token_bytes=1"),
        (bare(RANDOM % 65, "u1"), {}, "token_bytes=1"),
        (bare(RANDOM)[:-1], {}, "no whole number of 2-byte tokens"),
        (
            bare([*range(500), 777]),
            {"vocabulary": 600},
            "token 777 at position 500, beyond the vocabulary of 600",
        ),
        (llm_c(RANDOM)[:-2], {}, "promises 5,000 tokens"),
        (llm_c(RANDOM, dtype="<u4"), {}, "another token width"),
        (llm_c(RANDOM), {"width": 4}, "have 2 bytes, not 4"),
        (llm_c(RANDOM, 20240522), {}, "magic number 20240522"),
        (llm_c(RANDOM, version=2), {}, "version 2"),
        (npy(RANDOM, "<f4"), {}, "float32"),
        (npy(RANDOM)[:-2], {}, "cut short"),
        (npy(RANDOM - 100, "<i4"), {}, "which no tokenizer has"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS"),
        (b"", {}, "is empty"),
        (bare(range(5)), {}, "too few for a context of 8"),
        (bare(range(12)), {}, "no training file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        load_tokens(folder_of(tmp_path, {"train.bin": content}), 8, **options)


def test_an_epoch_deals_every_window_once_and_the_next_cuts_others(tmp_path):
    files = {"a.bin": bare(range(201)), "b.npy": npy(range(1000, 1161)), "val.bin": bare(range(9))}
    data = load_tokens(folder_of(tmp_path, files), 4)
    epochs = [[row for rank in range(3) for row in dealt(data, 3, rank, epoch)] for epoch in (0, 1)]
    assert sorted(token for row in epochs[0] for token in row) == [*range(200), *range(1000, 1160)]
    assert (
        epochs[0] != sorted(epochs[0]) and len(set(map(tuple, epochs[1])) - set(map(tuple, epochs[0]))) == 88
    )
    assert dealt(data, 3, 1, epoch=1, start=2, accumulate=2) == epochs[1][30:60][12:]
    assert dealt(data, 3, 0, seed=1) != epochs[0][:30]


def test_each_host_trains_on_its_own_files_and_all_share_one_test(tmp_path):
    first = {"0.bin": bare(range(161)), "val.bin": bare(range(3000, 3021))}
    hosts = [folder_of(tmp_path / "a", first), folder_of(tmp_path / "b", {"1.bin": bare(range(1000, 1081))})]

    def rank(world, stages=1):
        channel = Channel(world.group)
        source = hosts[world.rank == 1]
        data = load_tokens(source, 4, stages=stages, gather=lambda value: channel.gather(value, "here"))
        return data.fingerprint, everything(data.test), np.ravel(dealt(data, 3, world.rank)).tolist()

    fingerprints, tests, seen = zip(*decentsgd.simulate(rank, 3), strict=True)
    assert sorted(seen[0] + seen[2]) == list(range(160)) and sorted(seen[1]) == list(range(1000, 1080))
    assert tests == (list(range(3000, 3021)),) * 3
    together = folder_of(tmp_path / "all", first | {"1.bin": bare(range(1000, 1081))})
    assert set(fingerprints) == {load_tokens(together, 4).fingerprint}
    with pytest.raises(InputError, match="stages of one pipeline"):
        decentsgd.simulate(lambda world: rank(world, stages=2), 2)


def test_a_huge_file_takes_no_memory_and_is_checked_as_it_is_read(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.write(bare(RANDOM))
        file.seek(2 * 8_000_000)
        file.write(bare([60_000]))
        file.truncate(10 * 2**30)
    tracemalloc.start()
    data = load_tokens(str(tmp_path), 8)
    deal = next(iter(TokenDealer(data.train, Options(), range(2)).epoch(3, 1, 10**7)))
    assert next(data.train.batches(deal.batches))[0].shape == (16, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data.train) > 600_000_000 and peak < 20 * 2**20
    with pytest.raises(InputError, match="token 60000 at position 8,000,000"):
        next(data.train.batches([[1_000_000]]))
