"""An attention rank's control connection to one FFN endpoint, as a transport works with it."""

import threading
import time
from collections.abc import Callable, Sequence

from afdserve.config import Endpoint
from afdserve.errors import AfdError, Refused
from afdserve.exchange.control.channel import Channel, M
from afdserve.exchange.control.fields import MAX_LANES_PER_PEER, Message
from afdserve.exchange.control.handshake import dial
from afdserve.exchange.control.lane_messages import Answered, Attach, Attached, Declined, Full
from afdserve.exchange.control.messages import Caller, Identity, Welcome
from afdserve.exchange.lane.doorbell import Bell

ATTACH_TIMEOUT_S = 180.0


class Unusable(AfdError):
    """This transport cannot join the two ranks, though another might."""


class NoRoom(Refused):
    """The FFN rank is at a limit on lanes, though a replica may not be."""

    def __init__(self, reason: str, *, passing: bool = False) -> None:
        super().__init__(reason)
        self.passing = passing
        """Whether room will come by itself, once the lanes of departed ranks have rested."""


class Connection:
    """One thread dials and receives. Others may read the attributes, and send."""

    def __init__(self, slot: int, endpoint: Endpoint, caller: Caller, identity: Identity) -> None:
        self.slot, self.endpoint = slot, endpoint
        self.channel: Channel | None = None
        self.welcome: Welcome | None = None
        """Set while a ready FFN rank is connected."""
        self.attached: Attached | None = None
        """Set while it serves our lanes."""
        self.transport = ""
        self.doorbell: Bell | None = None
        """Wakes whoever answers in this slot of a shared lane."""
        self.answers = [threading.Semaphore(0) for _ in range(MAX_LANES_PER_PEER)]
        """For each lane, released by every Answered."""
        self.on_answered: Callable[[Answered], None] = self._release
        """A transport may put its own in place, until the next dial."""
        self._caller, self._identity = caller, identity

    def __str__(self) -> str:
        return f"FFN rank {self.slot} at {self.endpoint}"

    def lost_for_good(self, cause: object) -> str:
        return (
            f"Lost {self} ({cause}). The {self.transport} connector cannot recover: restart the "
            "deployment, or use the local or network connector."
        )

    def dial(self, address: Endpoint | str) -> Welcome:
        """Replace the channel, once the new one is open."""
        channel, welcome = dial(address, self._caller, self._identity)
        previous, self.channel, self.on_answered = self.channel, channel, self._release
        if previous is not None:
            previous.close()
        return welcome

    def offer(self, message: Attach, descriptors: Sequence[int] = ()) -> Attached:
        return self.ask(message, Attached, descriptors)

    def ask(self, message: Message, kind: type[M], descriptors: Sequence[int]) -> M:
        """For a reply that the peer's loop must give."""
        assert self.channel is not None
        self.channel.send(message, descriptors)
        reply = self.receive(ATTACH_TIMEOUT_S)
        if not isinstance(reply, kind):
            raise TimeoutError(f"it did not take our lanes within {ATTACH_TIMEOUT_S:g} s")
        return reply

    def _release(self, message: Answered) -> None:
        self.answers[message.lane].release()

    def receive(self, timeout: float) -> Message | None:
        """The next message that is not an Answered."""
        assert self.channel is not None
        deadline = time.monotonic() + timeout
        while isinstance(message := self.channel.receive(deadline - time.monotonic()), Answered):
            self.on_answered(message)
        if isinstance(message, Declined):
            raise Unusable(f"the {self.transport} connector failed: {message.reason}")
        if isinstance(message, Full):
            raise NoRoom(message.reason, passing=message.passing)
        return message
