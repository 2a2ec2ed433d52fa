"""A meeting point and ranks as threads of one process, which talk over real sockets on loopback."""

import asyncio
import contextlib
import threading
import time

import torch

import decentsgd
from decentsgd.comm.elastic import messages, point
from decentsgd.comm.elastic.access import Address
from decentsgd.comm.elastic.group import Alone
from decentsgd.comm.elastic.network import Settings

SECRET = b"the secret of these tests"
PATIENCE_S = 120


def until(condition):
    latest = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < latest, "it never happened"
        time.sleep(0.01)
    return found


class Point:
    def __init__(self, port=0):
        self.address, self.log = None, []
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(port)], daemon=True)
        self._thread.start()
        until(lambda: self.address)

    async def _serve(self, port):
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        with contextlib.suppress(asyncio.CancelledError):
            ready = lambda address: setattr(self, "address", address)  # noqa: E731
            await point.serve(Address("127.0.0.1", port), SECRET, ready, self.log.append)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()

    def rows(self):
        return asyncio.run(point.ask(self.address, SECRET, PATIENCE_S))


class Tally:
    """Something to carry. A newcomer's first load can be made to take as long as the test likes."""

    def __init__(self, while_fetching=None):
        self.count, self._while_fetching = 0, while_fetching

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, hold, self._while_fetching = state["count"], self._while_fetching, None
        if hold:
            hold(self.count)


def new_model(width=160, offset=0.0):
    model = torch.nn.Sequential(
        torch.nn.Linear(16, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 64, bias=False)
    )
    model[0].bias.data += offset
    model[1].running_var += offset
    return model


class Job:
    """Its ranks train until `finish`. Each but the first has weights that would show if they ever got in."""

    def __init__(self, point, min_ranks=2, timeout=60.0, **options):
        self.point, self.options = point, options
        self.settings = Settings(point.address, SECRET, min_ranks, timeout)
        self.ranks, self.stopping = [], False

    def add(self, **changes):
        self.ranks.append(rank := Rank(self, offset=1000.0 * bool(self.ranks), **changes))
        return rank

    def start(self, count):
        first = self.add()
        until(lambda: self.point.rows() or first.raise_error())
        ranks = [first, *(self.add() for _ in range(count - 1))]
        self.await_members(*ranks)
        return ranks

    def await_members(self, *ranks):
        """Until just these are the members, and have taken a few steps together."""

        def agree():
            seen = {rank.raise_error() or (rank.history and rank.history[-1][1]) or () for rank in ranks}
            return len(seen) == 1 and len(seen.pop()) == len(ranks)

        until(agree)
        self.await_steps(ranks, 4)

    def await_steps(self, ranks, count):
        wanted = max(rank.steps for rank in ranks) + count
        until(lambda: all(rank.raise_error() or rank.steps >= wanted for rank in ranks))

    def finish(self, *ranks):
        self.stopping = True
        for rank in ranks:
            rank.wait()
            rank.raise_error()

    def abort(self):
        for rank in self.ranks:
            rank.kill()


class Rank:
    def __init__(
        self, job, offset, while_fetching=None, hook=lambda: None, width=160, settings=(), **options
    ):
        self.job, self.model, self.tally = job, new_model(width, offset), Tally(while_fetching)
        self.gossip = self.error = self.final = None
        self.steps, self.hook = -1, hook
        #: After each step: its number, the members, and now and then the common model.
        self.history = []
        self._killed, self._group = False, Alone(job.settings._replace(**dict(settings)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self._thread = threading.Thread(target=self._run, args=[job.options | options], daemon=True)
        self._thread.start()

    @property
    def attempt(self):
        return self.gossip._membership._attempt

    def kill(self):
        """It hangs up on all without a word."""
        if self.gossip is not None:
            with self.attempt.acting() as member:
                member.hear_point(messages.Dismissal(messages.REFUSED, "it was killed"))
        self._killed = True  # not sooner, or it might begin its final average as a member
        if self.gossip is not None:
            self.wait()

    def wait(self):
        until(lambda: not self._thread.is_alive())
        return self.error

    def raise_error(self):
        if self.error is not None:
            raise self.error

    def theta(self):
        model = self.gossip._engine.model
        model.loop.wait()
        return b"".join(
            part.state["theta"].numpy().tobytes() for part in model.slices if "theta" in part.state
        )

    def _run(self, options):
        try:
            carry = {"scheduler": self.scheduler, "tally": self.tally}
            self.gossip = gossip = decentsgd.Gossip(
                self.model, optimizer=self.optimizer, carry=carry, group=self._group, **options
            )
            with gossip:
                while not self._killed and (gossip.steps % 5 or not any(gossip.gather(self.job.stopping))):
                    self._step(gossip)
                gossip.average()
                self.final = gossip.state_dict()
        except BaseException as error:
            self.error = error

    def _step(self, gossip):
        assert self.tally.count == self.scheduler.last_epoch == gossip.steps
        assert abs(self.optimizer.param_groups[0]["lr"] / (0.02 * 0.999**gossip.steps) - 1) < 1e-9
        assert self.model[0].bias.abs().max() < 1 and self.model[1].running_var.max() < 100
        self.hook()
        inputs = torch.randn(8, 16)
        self.optimizer.zero_grad()
        (self.model(inputs) - inputs.repeat(1, 4)).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        self.tally.count += 1
        time.sleep(0.005)
        gossip.step()
        self.history.append(
            (gossip.steps, tuple(gossip.alive), hash(self.theta()) if gossip.steps % 4 == 0 else None)
        )
        self.steps = gossip.steps
