"""The exceptions that a caller may want to tell apart."""


class Explained(Exception):
    """An error that needs no traceback. If one rank meets it in a collective call, all raise it. Private."""


class InputError(Explained, ValueError):
    """An argument, file or launch that cannot work. Commands print the message and exit with 2."""


class PeerTimeout(TimeoutError):
    """Another rank stayed silent past the timeout, or exited while this one was waiting for it."""


class Disconnected(RuntimeError):
    """The ranks that are left after a death no longer form a connected graph."""


class Left(SystemExit):
    """This rank is out of a job at a meeting point: after SIGTERM, or with code 0 since the job finished."""


class NonFinite(FloatingPointError):
    """A rank's model holds a NaN or an infinity. No other rank has taken those values in."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        #: The ranks, as the job numbers them, whose own models are not finite.
        self.ranks = ranks
        #: The step of gossip that met them, if one did. On a GPU the error comes some steps later.
        self.step: int | None = None


class Failure(Explained):
    """A command cannot go on, for a reason that the message states in full. Private."""


class Damaged(Failure):
    """A stored file is not what was written. Private."""
