"""Calls in forked processes, which start with everything that the parent has imported."""

import multiprocessing
import os
import re
import sys
import traceback
from multiprocessing.connection import wait

from afdserve.errors import ERROR_PREFIX, AfdError

TIMEOUT_S = 600


class Failure(Exception):
    def __init__(self, reason, refusal=False):
        super().__init__(reason)
        self.refusal = refusal
        """Whether the reason is one of afdserve's own errors."""


class Fork:
    """`function(*args)`, with its output in `log`. Leaving the context kills it."""

    def __init__(self, log, function, *args):
        context = multiprocessing.get_context("fork")
        self._log = log
        self._answers, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=self._run, args=(sender, function, args))
        sys.stdout.flush()
        self._process.start()
        sender.close()

    def _run(self, sender, function, args):
        with self._log.open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        try:
            sender.send((function(*args), None))
        except Exception as error:
            traceback.print_exc()
            own = isinstance(error, AfdError)
            text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            reason = text if own else f"{type(error).__name__}: {text}"
            sender.send((None, (" ".join(reason.split()), own)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()

    def result(self, *needed):
        """Raises `Failure` if this call fails, or one of the `needed` ends before it."""
        forks = {fork._answers: fork for fork in (self, *needed)}
        ready = wait(forks, TIMEOUT_S)
        if not ready:
            raise Failure(f"no answer in {TIMEOUT_S} s")
        try:
            value, failure = ready[0].recv()
        except EOFError:
            log = forks[ready[0]]._log
            if refusal := re.search(f"{ERROR_PREFIX}(.*)", log.read_text()):
                raise Failure(refusal[1], refusal=True) from None
            raise Failure(f"The process died; see {log.name}.") from None
        if failure:
            raise Failure(*failure)
        return value


def call(log, function, *args):
    with Fork(log, function, *args) as fork:
        return fork.result()
