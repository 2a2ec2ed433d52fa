"""The exceptions that a caller may want to tell apart."""


class Explained(Exception):
    """An error whose message says everything, so that other ranks can raise it in turn. Private."""


class InputError(Explained, ValueError):
    """An argument, file or launch that cannot work. Commands print the message and exit with 2."""


class PeerTimeout(TimeoutError):
    """Another rank stayed silent past the timeout, or exited while this one was waiting for it."""


class Disconnected(RuntimeError):
    """The ranks that are left after a death no longer form a connected graph."""
