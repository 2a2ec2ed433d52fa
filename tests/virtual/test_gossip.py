"""Every rule and schedule against the dense recurrence."""

import io

import networkx as nx
import numpy as np
import pytest
import torch

import dense
from decentsgd import Gossip, InputError, codecs, simulate
from decentsgd.algorithms import Algorithm, Choco, Leader
from decentsgd.graph_manager import Round, Schedule, build_schedule, load_graph
from dense import Vector, assert_row, train

both_modes = pytest.mark.parametrize("overlap", [False, True], ids=["blocking", "overlapped"])


def run(comm, steps=12, loss=False, **options):
    model = Vector()
    with Gossip(model, comm=comm, **options) as gossip:
        train(gossip, model, comm, range(steps), loss)
    return model, gossip


@pytest.mark.virtual(1, 2, 3, 5, 8)
@both_modes
@pytest.mark.parametrize(
    ("graph", "schedule", "budget"),
    [
        ("complete", None, 1),
        ("complete", "one-peer", 0.3),
        ("ring", "fixed", 0.5),
        ("star", "matcha", 0.6),
        ("ring", None, 0.8),
    ],
)
def test_every_schedule_matches_the_dense_recurrence(comm, graph, schedule, budget, overlap):
    model, gossip = run(comm, graph=graph, schedule=schedule, budget=budget, overlap=overlap, piece_bytes=256)
    assert_row(model, dense.recurrence(gossip.schedule, comm.size, 12, overlap=overlap), comm)
    messages = sum(
        s == comm.rank for t in range(12) for r in gossip.schedule.rounds_at(t) for s, _, _ in r.arcs
    )
    assert gossip.bytes_sent == messages * dense.LENGTH * 8


@pytest.mark.virtual(8)
def test_fixed_is_the_textbook_matrix(comm):
    model, _ = run(comm, 5, graph="graph0", schedule="fixed")
    laplacian = nx.laplacian_matrix(load_graph("graph0", 8), nodelist=range(8)).toarray()
    spectrum, X = np.linalg.eigvalsh(laplacian), dense.start(8)
    for t in range(5):
        X = (np.eye(8) - 2 / (spectrum[1] + spectrum[-1]) * laplacian) @ (0.9 * X + 0.1 * dense.pull(t, 8))
    assert_row(model, X, comm)


@pytest.mark.virtual(4)
@both_modes
@pytest.mark.parametrize("wire", ["bf16", "fp16"])
def test_a_narrow_wire_keeps_the_mean_at_a_quarter_of_the_bytes(comm, wire, overlap):
    model, gossip = run(comm, graph="ring", schedule="fixed", wire=wire, overlap=overlap)
    rule = lambda X, arcs, t: dense.mix(X, arcs, t, dense.rounding_to(wire))  # noqa: E731
    assert_row(model, dense.recurrence(gossip.schedule, 4, 12, rule, overlap), comm)
    exact = dense.recurrence(gossip.schedule, 4, 12).mean(axis=0)
    np.testing.assert_allclose(np.mean(comm.allgather(model.x.detach().numpy()), axis=0), exact, atol=1e-13)
    assert gossip.bytes_sent == 12 * 2 * dense.LENGTH * 2


@pytest.mark.virtual(2)
def test_fp16_saturates_instead_of_overflowing(comm):
    model = Vector(4, torch.float32)
    gossip = Gossip(model, wire="fp16", comm=comm)
    model.x.data.fill_(1e6 * comm.rank)
    gossip.step()
    assert model.x.tolist() == [[32752.0, 1e6 - 32752][comm.rank]] * 4


@pytest.mark.virtual(5)
@both_modes
def test_average_every(comm, overlap):
    model, gossip = run(comm, 11, graph="ring", budget=0.5, average_every=4, overlap=overlap)
    assert_row(model, dense.recurrence(gossip.schedule, 5, 11, overlap=overlap, average_every=4), comm)


@pytest.mark.virtual(8)
@both_modes
@pytest.mark.parametrize("coefficients", [(), (0.3, 0.1, 0.2, 0.2)])
@pytest.mark.parametrize(("graph", "schedule"), [("graph0", "matcha"), (["graph0", "star", "ring"], "fixed")])
def test_leader(comm, graph, schedule, coefficients, overlap):
    options = {"graph": graph, "schedule": schedule, "budget": 0.7, "overlap": overlap}
    model, gossip = run(comm, loss=True, algorithm=Leader(*coefficients), **options)
    assert_row(model, dense.recurrence(gossip.schedule, 8, 12, dense.leader(*coefficients), overlap), comm)


def test_a_leader_that_never_gets_a_loss_says_so():
    with pytest.warns(UserWarning, match=r"Leader has had no loss in 3 steps; call step\(loss\)"):
        simulate(lambda world: run(world.group, 3, algorithm="leader"), 2)


@pytest.mark.virtual(5)
@both_modes
@pytest.mark.parametrize("schedule", ["fixed", "matcha", "planned"])
@pytest.mark.parametrize(
    ("compressor", "compress"), [("topk:0.1", dense.top_tenth), ("sign", dense.scaled_sign)]
)
def test_choco(comm, compressor, compress, schedule, overlap):
    model, gossip = run(
        comm, graph="ring", schedule=schedule, budget=0.6, algorithm=Choco(compressor), overlap=overlap
    )
    assert_row(model, dense.recurrence(gossip.schedule, 5, 12, dense.choco(compress), overlap), comm)


@pytest.mark.virtual(3)
@pytest.mark.parametrize("schedule", ["fixed", "matcha"])
@pytest.mark.parametrize("compressor", ["randk:0.3", "qsgd:4"])
def test_choco_with_a_random_compressor(comm, compressor, schedule):
    """The reference is told what each rank sent; unit tests check that against the formula."""
    codec, model, sent = codecs.build(compressor), Vector(), []

    class Recording(codecs.Codec):
        decode = staticmethod(codec.decode)

        def encode(self, x, random):
            message = codec.encode(x, random)
            sent.append((x.numpy().copy(), codec.decode(message, x).numpy()))
            return message

    rule = Choco(Recording(), gamma=0.1)
    gossip = Gossip(model, "ring", schedule, budget=0.7, algorithm=rule, comm=comm)
    train(gossip, model, comm, range(12))
    records = [record for theirs in comm.allgather(sent) for record in theirs]

    def compress(v):
        return records.pop(
            next(k for k, (given, _) in enumerate(records) if np.allclose(given, v, atol=1e-11))
        )[1]

    if schedule == "fixed":  # one message serves both neighbours
        records *= 2
    assert_row(model, dense.recurrence(gossip.schedule, 3, 12, dense.choco(compress)), comm)


@pytest.mark.virtual(4)
@pytest.mark.parametrize("compressor", ["topk:0.3", "qsgd:15"])
def test_choco_reaches_the_mean_on_a_changing_schedule(comm, compressor):
    """Not with sign, whose dense recurrence needs many thousands of steps once the residual is spiky."""
    model = Vector()
    gossip = Gossip(model, "ring", "matcha", budget=0.5, algorithm=Choco(compressor, gamma=0.25), comm=comm)
    dense.local_step(model, 0, comm)
    for _ in range(700):
        gossip.step()
    mean = (0.9 * dense.start(4) + 0.1 * dense.pull(0, 4)).mean(axis=0)
    assert_row(model, [mean] * 4, comm, 1e-8)


@pytest.mark.virtual(3)
@pytest.mark.parametrize("compressor", ["topk:0.01", "randk:0.03", "qsgd:1"])
def test_chocos_default_step_is_stable_under_strong_compression(comm, compressor):
    def remaining(rule):
        model = torch.nn.Linear(2000, 1, bias=False)
        with Gossip(model, "ring", "fixed", algorithm=rule, comm=comm) as gossip:
            torch.nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(comm.rank))
            start = gossip.disagreement()
            for _ in range(600):
                gossip.step()
            return gossip.disagreement() / start

    assert remaining(Choco(compressor)) < 0.01 < remaining(Choco(compressor, gamma=0.1))


class OneWayRing(Schedule):
    def rounds_at(self, t):
        return [
            Round((rank, (rank + 1 + t % 2) % self.size, 0.25) for rank in range(self.size) if rank != t % 3)
        ]


class Highest(Algorithm):
    def update(self, x, neighbours):
        for theirs in neighbours.exchange(x).values():
            torch.maximum(x, theirs, out=x)


def highest(X, arcs, t):
    return np.array([X[[i] + [s for s, target, _ in arcs if target == i]].max(axis=0) for i in range(len(X))])


@pytest.mark.virtual(4)
@both_modes
@pytest.mark.parametrize(("algorithm", "rule"), [("mix", dense.mix), (Highest(), highest)])
def test_a_users_directed_schedule_and_rule(comm, algorithm, rule, overlap):
    model, gossip = run(comm, schedule=OneWayRing(), algorithm=algorithm, overlap=overlap, piece_bytes=64)
    assert_row(model, dense.recurrence(gossip.schedule, 4, 12, rule, overlap), comm)


@pytest.mark.virtual(3)
def test_a_built_schedule_is_used_as_it_is(comm):
    schedule = build_schedule(load_graph("star", 3), "matcha", budget=0.5, seed=4)
    model, gossip = run(comm, schedule=schedule)
    assert gossip.schedule is schedule
    assert_row(model, dense.recurrence(schedule, 3, 12), comm)


@pytest.mark.virtual(3)
def test_average_and_disagreement(comm):
    model = Vector()
    gossip = Gossip(model, "star", "fixed", overlap=True, comm=comm)
    train(gossip, model, comm, range(4))
    gossip.finish()
    X = dense.recurrence(gossip.schedule, 3, 4, overlap=True)
    assert gossip.disagreement() == pytest.approx(((X - X.mean(axis=0)) ** 2).sum() / 3, rel=1e-12)
    gossip.average()
    assert_row(model, [X.mean(axis=0)] * 3, comm)
    assert len(set(comm.allgather(model.x.detach().numpy().tobytes()))) == 1


@pytest.mark.virtual(4)
@both_modes
@pytest.mark.parametrize("algorithm", ["mix", Leader(), Choco("randk:0.2"), Choco("qsgd:7")], ids=str)
@pytest.mark.parametrize("schedule", ["fixed", "matcha"])
def test_looking_saving_and_resuming_change_no_bit(comm, schedule, algorithm, overlap):
    options = {
        "graph": "ring",
        "schedule": schedule,
        "budget": 0.7,
        "algorithm": algorithm,
        "overlap": overlap,
    }
    straight, whole = run(comm, loss=True, **options)

    model, file = Vector(), io.BytesIO()
    with Gossip(model, comm=comm, **options) as gossip:
        train(gossip, model, comm, range(7), loss=True)
        with gossip.averaged():
            assert gossip.disagreement() == 0
        state = gossip.state_dict()
        train(gossip, model, comm, range(7, 12), loss=True)
    assert torch.equal(model.x, straight.x)

    torch.save(state, file)
    file.seek(0)
    model = Vector()
    with Gossip(model, comm=comm, **options) as gossip:
        gossip.load_state_dict(torch.load(file, weights_only=True))
        train(gossip, model, comm, range(7, 12), loss=True)
    assert torch.equal(model.x, straight.x)
    assert gossip.bytes_sent == whole.bytes_sent


@pytest.mark.virtual(2)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(comm):
    model = Vector()
    gossip = Gossip(model, comm=comm)
    theirs = comm.allgather(gossip.state_dict())[1 - comm.rank]
    refused = {
        "each rank saves and loads its own": theirs,
        "upgrade decentsgd": gossip.state_dict() | {"format_version": 3},
        "saved with overlap True": Gossip(Vector(), overlap=True, comm=comm).state_dict(),
        "saved with schedule one-peer at budget 0.5": Gossip(Vector(), budget=0.5, comm=comm).state_dict(),
        "another model's": Gossip(Vector(7), comm=comm).state_dict(),
        "not a state": model.state_dict(),
    }
    model.x.data.fill_(3)
    for message, state in refused.items():
        with pytest.raises(InputError, match=message):
            gossip.load_state_dict(state)
    assert (model.x == 3).all()


@pytest.mark.virtual(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "choco", "wire": "bf16"}, "Choco cannot be combined with wire"),
        ({"algorithm": "ddp"}, "unknown algorithm 'ddp'"),
        ({"algorithm": Leader}, "an instance"),
        ({"average_every": 0}, "average_every must be"),
        ({"piece_bytes": 0.5}, "piece_bytes must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"budget": 2}, "budget"),
        ({"graph": "graph0"}, "8 nodes"),
        ({"schedule": "best"}, "best"),
        ({"schedule": OneWayRing(), "budget": 0.5}, "cannot change a schedule object"),
        ({"schedule": build_schedule(nx.path_graph(3))}, "built for 3 ranks"),
        ({"survive": True}, "survive needs MPI, and this job runs on virtual ranks"),
    ],
)
def test_bad_arguments_are_refused_on_all_ranks(comm, options, message):
    with pytest.raises(InputError, match=message):
        Gossip(Vector(), comm=comm, **options)


@pytest.mark.virtual(4)
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"model": Vector(5)},
            r"model: rank 0 has x torch.float64 \[203\].*rank 2 has x torch.float64 \[5\]",
        ),
        ({"graph": "ring"}, "differ in their graph"),
        ({"budget": 0.5}, "budget: rank 0 has 1.0, but rank 2 has 0.5"),
        ({"algorithm": Leader()}, "differ in their algorithm"),
        ({"seed": 1}, "differ in their seed"),
        ({"graph": "no-such-graph"}, "rank 2: .*no-such-graph"),
    ],
)
def test_ranks_that_were_given_different_things_are_told_what_differs(comm, odd, message):
    with pytest.raises(InputError, match=message):
        Gossip(**{"model": Vector(), "comm": comm} | (odd if comm.rank == 2 else {}))


@pytest.mark.virtual(2)
def test_misuse_is_named(comm):
    gossip = Gossip(Vector(), comm=comm)
    with gossip.averaged(), pytest.raises(RuntimeError, match="outside the block"):
        gossip.step()
    gossip.close()
    gossip.close()
    with pytest.raises(RuntimeError, match="closed"):
        gossip.step()
