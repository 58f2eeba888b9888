"""The course of one scenario: serve, measure, stop, and compare with the baseline.

An AFD deployment is stopped before its baseline is looked for. So the two never need the devices
at once, and a baseline that another process is computing is awaited as late as possible.
"""

import json
import math
import time

from afdserve.config import DEFAULT_HOST, Endpoint
from afdserve.doctor import read_gsm8k
from afdserve.launch.serve import answers_health
from tests.e2e import parity
from tests.e2e.accuracy import gsm8k
from tests.e2e.launches import afd_launches, afd_settings, baseline_launch
from tests.e2e.process_utils import GateFailure, in_background, tool
from tests.e2e.ranks import Ranks, absent, unproven
from tests.e2e.settings import GSM8K_LIMIT

EVALUATOR = "tests.e2e.accuracy.gsm8k"
HEARTBEAT_LAG_S = 1.0
SETTLE_S = 10.0


class Trial:
    """Adds what it finds to `report`, and raises GateFailure when it cannot go on."""

    def __init__(self, plan, ports, processes, cache, report):
        self._plan, self._ports, self._processes = plan, ports, processes
        self._cache, self._report = cache, report
        self._url = f"http://{DEFAULT_HOST}:{ports.api}"
        self._prompts = parity.text_prompts() if plan.full else parity.token_prompts()
        self._model = cache.model()
        self._data = cache.gsm8k() if plan.full else None
        self._samples = plan.settings.gsm8k_limit
        if plan.full and self._samples == "all":
            self._samples = len(read_gsm8k(self._data / "test.jsonl"))
        self._gsm8k_s = plan.timeout_s * math.ceil(self._samples / GSM8K_LIMIT) if plan.full else 0

    def run(self):
        if self._plan.scenario.topology is None:
            expected = actual = self._baseline(is_the_scenario=True)
        else:
            actual = self._run_afd()
            expected = self._baseline(is_the_scenario=False) * (len(actual) // len(self._prompts))
        comparison = parity.compare(expected, actual, self._plan.dtype)
        self._report.parity = {
            "worst": comparison.worst,
            "mean": comparison.mean,
            "tolerance": parity.TOLERANCE[self._plan.dtype],
            "positions": comparison.positions,
            "diverged": comparison.diverged,
        }
        self._report.problems += [f"Against the baseline, {text}." for text in comparison.problems]

    def _wait(self, condition, what):
        self._processes.wait_for(condition, what, self._plan.timeout_s)

    def _healthy(self, port):
        return answers_health(Endpoint(DEFAULT_HOST, port))

    def _ask(self, engines):
        """Every engine gets at least two requests at once, or DBO would have nothing to split."""
        prompts = self._prompts * math.ceil(2 * engines / len(self._prompts))
        return in_background(
            lambda: parity.collect(
                self._url, prompts, engines=engines, timeout=self._plan.timeout_s
            )
        )

    def _answers(self, asked, name):
        self._wait(asked.done, f"the answers of {name}")
        if (error := asked.exception()) is not None:
            self._processes.check()
            raise GateFailure(f"A request to {name} failed: {error!r}. See {name}.log.")
        self._save(name, asked.result())
        return asked.result()

    def _save(self, name, traces):
        (self._processes.folder / f"{name}-traces.json").write_text(json.dumps(traces))

    def _baseline(self, *, is_the_scenario):
        path = self._cache.baseline_path(self._model)
        with self._cache.locked(path, 2 * self._plan.timeout_s + self._gsm8k_s):
            if path.exists() and not is_the_scenario:
                self._processes.say(f"reusing {path.name}")
                self._save("baseline", traces := json.loads(path.read_text()))
                return traces
            self._processes.serve(baseline_launch(self._plan, self._model, self._ports))
            self._wait(lambda: self._healthy(self._ports.api), "baseline to start")
            traces = self._answers(self._ask(1), "baseline")
            faults = parity.compare(traces, traces, self._plan.dtype).problems
            if any(len(t["tokens"]) != t["prompt_length"] + parity.NEW_TOKENS for t in traces):
                faults.append("a request was cut short")
            if faults:
                raise GateFailure(f"The baseline is incomplete or NaN: {'; '.join(faults)}.")
            if is_the_scenario:
                self._score(self._model)
            self._stop()
            path.with_suffix(".partial").write_text(json.dumps(traces))
            path.with_suffix(".partial").replace(path)
            return traces

    def _run_afd(self):
        plan, ports, plant = self._plan, self._ports, self._plan.overrides.plant
        model = self._cache.model(wrong_expert=True) if plant == "wrong-expert" else self._model
        ranks = Ranks(afd_settings(plan, ports))
        for launch in afd_launches(plan, model, ports):
            self._processes.serve(launch)
        self._processes.watchers.append(ranks.check_alive)
        try:
            self._wait(lambda: self._healthy(ports.ffn_health), "ffn to start")
            ranks.refresh()
            self._wait(lambda: self._healthy(ports.api), "attention to start")
            self._wait(lambda: not absent(ranks.refresh(), plan.scenario.topology), "every rank")
            asked = self._ask(plan.engines)
            if plant == "kill-ffn":
                self._wait(
                    lambda: asked.done() or any(e.get("requests") for e in ranks.refresh()),
                    "an FFN rank to be busy",
                )
                ranks.kill_one_ffn()
            traces = self._answers(asked, "attention")
            self._score(model)
            self._prove(ranks)
        finally:
            self._report.ranks = ranks.entries
            used = {name for entry in ranks.entries for name in entry.get("transports", ())}
            self._report.transports = sorted(used)
        self._stop()
        return traces

    def _prove(self, ranks):
        """Attention's counters travel by heartbeat, so they are given time to arrive."""
        started, scenario = time.monotonic(), self._plan.scenario

        def settled():
            waited = time.monotonic() - started
            if waited < HEARTBEAT_LAG_S:
                return False
            return not unproven(ranks.refresh(), scenario) or waited > SETTLE_S

        self._wait(settled, "the counters")
        self._report.problems += unproven(ranks.entries, scenario)

    def _score(self, model):
        if not self._plan.full:
            return
        folder, threshold = self._processes.folder, self._plan.settings.gsm8k_threshold
        arguments = [self._url, model, self._data, folder, "--limit", self._samples]
        arguments += ["--timeout", math.ceil(self._plan.timeout_s)]
        launch = tool("gsm8k", EVALUATOR, *arguments, env=gsm8k.OFFLINE)
        self._processes.run(launch, self._gsm8k_s)
        try:
            scores = dict(json.loads((folder / gsm8k.SCORES).read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise GateFailure(f"The evaluator left no scores ({error}). See gsm8k.log.") from None
        self._report.accuracy = {**scores, "threshold": threshold}
        self._report.problems += gsm8k.score_problems(scores, self._samples, threshold)

    def _stop(self):
        self._processes.check()  # A death up to this moment is a failure, not a stop.
        self._processes.stop_all()
