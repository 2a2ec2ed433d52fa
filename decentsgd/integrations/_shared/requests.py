"""A callback may ask one rank alone to stop, save or evaluate. All ranks must then do it in one step."""

from collections import deque
from functools import reduce
from operator import and_, or_

from decentsgd.comm.group import ByteAllgather, Group

LAG_STEPS = 16
_WHAT = "to settle what the callbacks asked for"


class Requests:
    """In each step a rank posts its requests to all others, as the bits of one byte.

    A rank that asks for nothing reads the replies `LAG_STEPS` later, so an ordinary step waits for nobody.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unread: deque[ByteAllgather] = deque()
        self.bytes_sent = 0

    def settle(self, asked: int, meeting: bool = False) -> int:
        """What all ranks do now. All call it equally often, and agree on whether this is a `meeting`.

        What all asked for is granted at once. What only some did is granted when the ranks next meet,
        and at the latest `LAG_STEPS` calls later.
        """
        self._unread.append(latest := ByteAllgather(self._group, asked, tag=0))
        self.bytes_sent += self._group.size - 1
        meeting = meeting or bool(asked and reduce(and_, latest.read(_WHAT)))
        granted = 0
        while len(self._unread) > (0 if meeting else LAG_STEPS):
            granted |= reduce(or_, self._unread.popleft().read(_WHAT))
        return granted
