"""What ranks send each other arrives as it was, and no message can make its reader run code."""

import dataclasses
import enum
import json
import math
import pickle
from collections import Counter, OrderedDict, deque, namedtuple
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import torch

from decentsgd import InputError, NonFinite
from decentsgd.comm import serialization
from decentsgd.comm.agreement import Difference
from decentsgd.comm.group import Group
from decentsgd.comm.serialization import decode, encode

Pair = namedtuple("Pair", "hidden mask")
Mode = enum.Enum("Mode", "TRAIN TEST")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    rows: torch.Tensor
    mode: Mode


class Cache:
    def __init__(self, keys):
        self.keys = keys


def test_control_data_keeps_its_values_and_types():
    graph = nx.Graph([(2, 0, {"latency_ms": 1.5}), (0, 1)], name="three")
    values = [
        *(
            None,
            True,
            -(2**70),
            0.1,
            math.inf,
            math.nan,
            2j,
            Fraction(1, 3),
            "Zürich\0\udc80",
            b"",
            b"\0\xff",
        ),
        *((), [[1], (2,)], {3}, frozenset({(1, 2)}), {1: {"dict": []}, (2, 3): None}, range(1, 9, 2)),
        *(
            Counter("aab"),
            OrderedDict(b=1, a=2),
            deque([1], 3),
            Path("runs/a b"),
            Difference("x", 0, 1, 2, [3]),
        ),
        *(np.float32(0.1), np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["a", "bc"])),
        *(torch.bfloat16, torch.Size([2]), torch.device("cpu"), torch.tensor(True), torch.empty(0, 3)),
        torch.arange(6).bfloat16().view(2, 3).T,
    ]
    *arrived, same_graph = decode(encode([*values, graph]))
    assert [(type(each), repr(each)) for each in arrived] == [(type(each), repr(each)) for each in values]
    assert nx.utils.graphs_equal(same_graph, graph) and list(same_graph) == [2, 0, 1]


def test_an_error_keeps_its_text_and_the_nearest_class_that_a_caller_can_catch():
    for error, kind in [
        (FileNotFoundError(2, "No such file", "model.pt"), FileNotFoundError),
        (NonFinite("rank 1 had NaN", (1,)), NonFinite),
        (json.JSONDecodeError("no value", "{", 1), ValueError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), ValueError),
        (InputError(print), InputError),
    ]:
        arrived = decode(encode(error))
        assert (type(arrived), str(arrived), vars(arrived)) == (kind, str(error), vars(error))


def test_a_users_classes_travel_between_stages_but_not_as_control_data():
    x, tensors = torch.ones(2, 2), []
    value = SimpleNamespace(pair=Pair(x, None), batch=Batch(x, Mode.TEST), cache=Cache([x]), top=x.max(0))
    arrived = decode(message := encode(value, tensors), tensors)
    assert len(tensors) == 3 and arrived.pair.hidden is arrived.batch.rows is arrived.cache.keys[0] is x
    assert arrived.batch.mode is Mode.TEST and arrived.top.indices is value.top.indices
    with pytest.raises(InputError, match="a Pair cannot be sent"):
        encode(value)
    with pytest.raises(RuntimeError, match="cannot be read"):
        decode(message)


def test_a_librarys_class_travels_once_the_user_has_allowed_it():
    value = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    with pytest.raises(InputError, match=r"a Normal cannot be sent.*add_safe_globals"):
        encode(value, [])
    with torch.serialization.safe_globals([type(value)]):
        assert decode(encode(value, tensors := []), tensors).scale is value.scale


def test_what_cannot_travel_is_refused_by_its_sender():
    (loop := []).append(loop)
    for value in (loop, print, Cache, np.array([None]), namedtuple("Local", "x")(1)):
        with pytest.raises(InputError, match="cannot be sent"):
            encode(value, [])


@pytest.mark.parametrize(
    "message",
    [
        pickle.dumps(Path("a")),
        b'{"object":["subprocess:Popen",[],{"dict":[]},{"dict":[]}]}\0',
        b'{"object":["decentsgd.comm.worker:Worker",[],{"dict":[]},{"dict":[]}]}\0',
        b'{"error":["builtins:print",["text"],{"dict":[]}]}\0',
        b'{"error":["builtins:SystemExit",[0],{"dict":[]}]}\0',
        b'{"enum":["no_such_module:Mode",1]}\0',
        b'{"dtype":["load"]}\0',
        b'{"array":["O",[1],{"bytes":[0,8]}]}\0' + bytes(8),
        b'{"bytes":[0,9]}\0short',
        b"[" * 100_000 + b"\0",
    ],
    ids=lambda message: repr(message[:40]),
)
def test_other_messages_are_refused_by_their_reader(message):
    with pytest.raises(RuntimeError, match="another rank's message cannot be read"):
        decode(message, [])


@pytest.mark.virtual(2)
def test_a_length_above_the_limit_is_refused(comm, monkeypatch):
    monkeypatch.setattr(serialization, "MOST_BYTES", 100)
    for name in ("gather_live", "_gather_bytes"):  # as real ranks do it
        monkeypatch.setattr(type(comm), name, getattr(Group, name))
    assert comm.allgather("x" * 200) == ["x" * 200] * 2
    with pytest.raises(RuntimeError, match="203 bytes, and the limit is 100"):
        comm.gather_live("x" * 200, "")
