"""Going on without ranks that die: a vote finds them, and the engine is given its new members.

Until all ranks have agreed on a death, the dead rank's neighbours simply mix without it.
"""

import logging

from decentsgd.comm.group import Vote
from decentsgd.engine.engine import Engine
from decentsgd.engine.events import WAITING, Event, MembersChanged
from decentsgd.formatting import counted, name_ranks

_CENSUS_STEPS = 8  # a vote on who is alive starts this often, and is read that much later

_log = logging.getLogger("decentsgd")


class Survival:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._channel = engine, engine.nodes.channel
        self._census: Vote | None = None
        engine.events.listeners.append(self._log_deaths)

    def before_step(self) -> None:
        engine, channel = self._engine, self._channel
        if engine.steps % _CENSUS_STEPS == 0:
            if self._census is not None:
                with engine.events.phase(WAITING):
                    self._census.result(f"in step {engine.steps}")
            self._census = channel.vote(False)
        if tuple(channel.members) != engine.members:
            engine.set_members(channel.members)

    def _log_deaths(self, event: Event) -> None:
        if isinstance(event, MembersChanged) and self._channel.is_first:
            dead = name_ranks(self._channel.job_ranks[rank] for rank in event.before if rank not in event.now)
            _log.warning(
                f"{dead} died; training goes on from step {event.step} on {counted(len(event.now), 'rank')}"
            )
