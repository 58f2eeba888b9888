"""Which loop an FFN rank runs."""

from afdserve.backends.compiler import BuildError
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.network import compiled_link
from afdserve.ffn.compiled import CompiledLoop
from afdserve.ffn.executor import Executor
from afdserve.ffn.loop import Loop
from afdserve.ffn.plain_loop import PlainLoop
from afdserve.ffn.scheduler import Policy
from afdserve.logs import log

PLAIN = "AFD_PLAIN_LOOP"


def open_loop(executor: Executor, policy: Policy, context: RankContext, *, plain: bool) -> Loop:
    if not plain:
        try:
            compiled_link.library()  # Now, or the loop would stand still for it later.
            return CompiledLoop(executor, policy, context)
        except BuildError as error:
            log.warning("The loop was not built (%s), so serving is slower. Install gcc.", error)
    return PlainLoop(executor, policy, context.doorbell)
