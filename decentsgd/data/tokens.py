"""A folder of token files as a data set. Each rank trains on the files that it sees.

Nothing here reads all tokens or lists all windows, so a terabyte opens as fast as a megabyte.
"""

from __future__ import annotations

import functools
import math
import os
import pickletools
import re
import uuid
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from decentsgd.data.across_ranks import Gather, agreed, alone
from decentsgd.data.files import files_under
from decentsgd.data.on_demand import OnDemand
from decentsgd.data.samples import Data, Indices, Request
from decentsgd.data.text import Windows
from decentsgd.data.token_files import (
    GPT2_VOCABULARY,
    LARGEST_VOCABULARY,
    SUFFIXES,
    WIDTHS,
    TokenFile,
    open_tokens,
)
from decentsgd.errors import InputError

_TEST_TOKENS = 2**18
_SAMPLED = 2**22  # tokens of all files together, from which the vocabulary is taken
_BLOCK = 2**14
_GOLDEN = (5**0.5 - 1) / 2


class _Shard(NamedTuple):
    """What other ranks learn of a file. The checksum covers its first and last tokens."""

    name: str
    tokens: int
    checksum: int


def token_paths(source: str) -> list[str]:
    """The token files that `source` is or holds, if any."""
    path = Path(source).expanduser()
    paths = files_under(path) if path.is_dir() else [str(path)] * os.path.lexists(path)
    return [each for each in paths if each.lower().endswith(SUFFIXES)]


def load_tokens(
    source: str,
    context: int,
    vocabulary: int | None = None,
    width: int | None = None,
    test_tokens: int | None = None,
    stages: int = 1,
    gather: Gather = alone,
) -> Data:
    """Collective. `stages` consecutive ranks are one replica, and `width` is the bytes of a token."""
    if width not in (None, *WIDTHS):
        raise InputError(f"token_bytes must be 1, 2, 4 or 8, not {width}")
    if vocabulary and vocabulary > LARGEST_VOCABULARY:
        raise InputError(f"a vocabulary may have at most {LARGEST_VOCABULARY:,} tokens, not {vocabulary:,}")
    test_tokens = test_tokens or _TEST_TOKENS
    own = agreed(lambda: _OwnFiles(source, width, vocabulary), gather)
    offers = gather((list(map(tuple, own.train)), len(own.test), own.vocabulary))
    held = {rank: {_Shard(*shard) for shard in offer[0]} for rank, offer in offers.items()}
    for rank in held:
        if held[rank] != held[first := rank - rank % stages]:
            raise InputError(
                f"ranks {first} and {rank} are stages of one pipeline, but see other token files"
            )
    vocabulary = vocabulary or max(offer[2] for offer in offers.values())
    counts = {shard: shard.tokens for shard in sorted(set().union(*held.values()))}

    # The test is the beginning of the validation files, or else the end of the first training file.
    if any(offer[1] for offer in offers.values()):
        parts = [(file, 0) for file in own.test]
    else:
        cut = next(iter(counts))
        counts[cut] = max(0, cut.tokens - min(test_tokens + 1, max(cut.tokens // 10, context + 1)))
        parts = [(own.train[cut], counts[cut])] if cut in own.train else []
    test = _common_test(parts, test_tokens + 1, vocabulary, gather)
    if len(test) <= context:
        raise InputError(
            f"{source} gives {len(test):,} tokens to test on, too few for a context of {context}; shorten "
            "the context, or give more tokens"
        )

    def windows(shards: Collection[_Shard]) -> int:
        return sum(_windows_in(counts[shard], context) for shard in shards)

    fewest = min(held, key=lambda rank: windows(held[rank]))
    if not windows(held[fewest]):
        raise InputError(
            f"rank {fewest} has no training file in {source} that is longer than the context of {context} "
            "tokens; give it one, or shorten the context"
        )
    strangers = {rank // stages for rank in held if held[rank] != own.train.keys()}
    files = [(file, counts[shard]) for shard, file in own.train.items()]
    train = TokenWindows(files, context, vocabulary, windows(counts), strangers)
    notes = [f"the files hold {sum(counts.values()):,} training tokens, of a vocabulary of {vocabulary:,}"]
    if strangers:
        notes.append(
            f"the hosts hold different token files, and each rank trains on its host's; rank {fewest} has "
            f"the fewest examples, {windows(held[fewest]):,}"
        )
    tested = Windows(test[None], np.zeros(1, np.int64), context)
    test_checksum = zlib.crc32(test.data, vocabulary)
    checksum = zlib.crc32(repr([(shard.tokens, shard.checksum) for shard in counts]).encode(), test_checksum)
    return TokenData(source, (context,), vocabulary, train, tested, source, tuple(notes), checksum)


class TokenData(Data):
    train: TokenWindows

    @property
    def fingerprint(self) -> str:
        """It covers the files of all hosts, wherever each lies."""
        windows = f"{self.train.total} + {len(self.test)} examples of {self.shape[0]} tokens"
        return f"{windows} from a vocabulary of {self.classes}, with checksum {self.text_checksum:08x}"

    @property
    def in_common(self) -> str:
        """Machines that come and go may bring any training files."""
        tokens = next(self.test.batches([range(len(self.test))]))[0].numpy()
        return f"a vocabulary of {self.classes} and test tokens with checksum {zlib.crc32(tokens.data):08x}"


class TokenWindows(OnDemand):
    """The windows that tile this rank's files. A batch is (tokens, their successors).

    Index `lap * len(self) + k` is window k again, but cut at another place in each lap.
    """

    def __init__(
        self,
        files: Sequence[tuple[TokenFile, int]],
        context: int,
        vocabulary: int,
        total: int,
        strangers: Collection[int],
    ) -> None:
        #: The windows in the files of all ranks, and the replicas that see other files than this rank.
        self.total, self.strangers = total, strangers
        self._maker = maker = _WindowMaker(files, context, vocabulary)
        self.labels = np.broadcast_to(np.int64(0), maker.starts[-1])  # which takes no memory

    def shuffled(self, places: Iterable[int], seed: int) -> Indices:
        """The indices at these places of an endless walk, which visits every window once in each lap."""
        count, indices = len(self), []
        for place in places:
            lap = place // count
            stride, first = _walk(count, seed, lap)
            indices.append(lap * count + (first + stride * place) % count)
        return np.array(indices, np.int64)


@functools.lru_cache(4)
def _walk(count: int, seed: int, lap: int) -> tuple[int, int]:
    """A random stride that shares no factor with `count`, and so passes every place, and where to start."""
    generator = np.random.default_rng([seed, lap])
    while True:
        stride, first = generator.integers(count, size=2).tolist()
        if math.gcd(stride, count) == 1:
            return stride, first


class _WindowMaker(Dataset):
    def __init__(self, files: Sequence[tuple[TokenFile, int]], context: int, vocabulary: int) -> None:
        self._files, self._context, self._vocabulary = files, context, vocabulary
        self.starts = np.cumsum([0, *(_windows_in(tokens, context) for _, tokens in files)])

    def __getitem__(self, request: Request) -> tuple[torch.Tensor, torch.Tensor] | InputError:
        try:
            tokens = torch.from_numpy(np.stack([self._window(index) for index in request[0].tolist()]))
        except InputError as error:
            return error  # OnDemand raises it, in the rank and not in a worker
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def _window(self, index: int) -> np.ndarray:
        lap, window = divmod(index, int(self.starts[-1]))
        number = int(self.starts.searchsorted(window, "right")) - 1
        (file, tokens), context = self._files[number], self._context
        start = (window - int(self.starts[number])) * context + int(lap * _GOLDEN % 1 * context)
        return file.read(min(start, tokens - context - 1), context + 1, self._vocabulary)


class _OwnFiles:
    """This rank's files. Samples of them are checked against the vocabulary, or tell what it is."""

    def __init__(self, source: str, width: int | None, vocabulary: int | None) -> None:
        if not (paths := token_paths(source)):
            raise InputError(f"{source} has no .bin or .npy file; each host needs some to train on")
        path = Path(source).expanduser()
        root = path if path.is_dir() else path.parent
        files = {os.path.relpath(each, root): open_tokens(each, width) for each in paths}
        words = {name: set(re.findall("[a-z]+", name.lower())) if path.is_dir() else set() for name in files}
        validation = [name for name in files if words[name] & {"val", "valid", "validation"}]
        tests = [name for name in files if "test" in words[name] and "train" not in words[name]]
        self.test = [files[name] for name in validation or tests]
        training = {name: file for name, file in files.items() if name not in (*validation, *tests)}
        self.train = {_describe(name, file): file for name, file in training.items()}
        if not self.train:
            raise InputError(f"{source} has only files named val or test; each host needs some to train on")
        used = [*training.values(), *self.test]
        blocks = max(1, _SAMPLED // _BLOCK // len(used))
        sampled = 1 + max(_largest(file, blocks, vocabulary or LARGEST_VOCABULARY) for file in used)
        stated = _stated_vocabulary(root / "meta.pkl") or max(file.vocabulary for file in used)
        if sampled <= stated or 50_000 < sampled <= GPT2_VOCABULARY:
            self.vocabulary = stated if sampled <= stated else GPT2_VOCABULARY
        elif all(file.count <= blocks * _BLOCK for file in used):
            self.vocabulary = sampled
        else:  # room for rare tokens that the samples have missed
            self.vocabulary = -(-sampled // 256) * 256


def _windows_in(tokens: int, context: int) -> int:
    return max(0, tokens - 1) // context


def _describe(name: str, file: TokenFile) -> _Shard:
    count = min(file.count, 1024)
    ends = [file.read(start, count) for start in (0, file.count - count)] if count else []
    return _Shard(name, file.count, zlib.crc32(b"".join(end.tobytes() for end in ends)))


def _largest(file: TokenFile, blocks: int, vocabulary: int) -> int:
    """The largest token in so many evenly spaced blocks, which cover all of a small file."""
    size = min(_BLOCK, file.count)
    starts = np.linspace(0, file.count - size, min(blocks, -(-file.count // _BLOCK)), dtype=np.int64)
    return max((int(file.read(start, size, vocabulary).max()) for start in starts.tolist()), default=0)


def _stated_vocabulary(meta: Path) -> int:
    """The `vocab_size` in nanoGPT's meta.pkl, or 0. The pickle is only scanned, since loading runs code."""
    try:
        values = (
            value
            for op, value, _ in pickletools.genops(meta.read_bytes())
            if op.stack_after and op.name != "MEMOIZE"
        )
        next(value for value in values if value == "vocab_size")
        return size if isinstance(size := next(values), int) and size <= LARGEST_VOCABULARY else 0
    except (OSError, ValueError, StopIteration):
        return 0


def _common_test(
    parts: Sequence[tuple[TokenFile, int]], most: int, vocabulary: int, gather: Gather
) -> np.ndarray:
    """The first tokens of these (file, start), from the rank that has most, so one host suffices."""

    def read() -> bytes:
        pieces, left = [], most
        for file, start in parts:
            if count := min(left, file.count - start):
                pieces.append(file.read(start, count, vocabulary).astype("<u4").tobytes())
                left -= count
        return b"".join(pieces)

    tokens, name = agreed(read, gather), uuid.uuid4().hex
    offers = gather((name, zlib.crc32(tokens), len(tokens)))
    sender, *wanted = max((offer for _, offer in sorted(offers.items())), key=lambda offer: offer[2])
    if any(list(offer[1:]) != wanted for offer in offers.values()):
        tokens = b"".join(gather(tokens if name == sender else b"").values())
    return np.frombuffer(tokens, "<u4")
