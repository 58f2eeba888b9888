"""What the ranks themselves report: that none died, and that each did the scenario's work."""

import contextlib

import psutil

from afdserve.config import parse_config
from afdserve.monitor.status import read_status
from tests.e2e.process_utils import GateFailure


class Ranks:
    """Follows each rank's process, because the FFN command replaces a dead rank and carries on."""

    def __init__(self, settings):
        self._config = parse_config(settings)
        self._pids, self._processes = {}, {}
        self.entries = []

    def refresh(self):
        """Ask the ranks for their `entries`."""
        self.entries = read_status(self._config).ranks
        for entry in self.entries:
            name, pid = _name(entry), entry["pid"]
            if pid is not None and self._pids.setdefault(name, pid) != pid:
                raise GateFailure(
                    f"{name} (pid {self._pids[name]}) died and was replaced. Its log says why."
                )
        self.check_alive()
        return self.entries

    def check_alive(self):
        for name, pid in self._pids.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                if name not in self._processes:
                    self._processes[name] = psutil.Process(pid)
                process = self._processes[name]
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    continue
            raise GateFailure(f"{name} (pid {pid}) died. Its log says why.")

    def kill_one_ffn(self):
        self._processes["FFN rank 0"].kill()


def _name(entry):
    return f"{'FFN' if entry['role'] == 'ffn' else 'Attention'} rank {entry['rank']}"


def absent(entries, topology):
    """The ranks of `topology` that are not ready."""
    ready = {_name(entry) for entry in entries if entry["state"] == "ready"}
    wanted = [f"Attention rank {rank}" for rank in range(topology.attention)]
    wanted += [f"FFN rank {rank}" for rank in range(topology.ffn)]
    return [name for name in wanted if name not in ready]


def _attention_faults(entry, scenario):
    expected = {
        "steps": True,
        "graph_steps": scenario.graph,
        "split_steps": scenario.dbo,
        "split_graph_steps": scenario.graph and scenario.dbo,
        "resident_picks": scenario.resident,
        "fetched_picks": scenario.resident,
        "sent_picks": True,
        "failovers": False,
    }
    for counter, moves in expected.items():
        if bool(entry[counter]) != moves:
            yield f"has {counter} = {entry[counter]}, which must be {'above 0' if moves else 0}"
    connector = parse_config({"connector": scenario.connector}).connector
    if not entry["transports"] or (connector != "auto" and entry["transports"] != [connector]):
        yield f"used the transports {entry['transports']} for the connector {connector}"


def _ffn_faults(entry, scenario):
    for counter in ("requests", "batches", "tokens"):
        if not entry[counter]:
            yield f"has {counter} = 0, which must be above 0"
    asked = {"connector": scenario.connector, "async": scenario.async_mode or None}
    mode = "async" if parse_config(asked).async_mode else "sync"
    if entry["mode"] != mode:
        yield f"ran in {entry['mode']} mode, not {mode}"


def unproven(entries, scenario):
    """Why these counters do not prove that the scenario ran; empty if they do."""
    problems = [f"{name} is not ready." for name in absent(entries, scenario.topology)]
    for entry in entries:
        if entry["state"] == "ready":
            faults = _ffn_faults if entry["role"] == "ffn" else _attention_faults
            problems += [f"{_name(entry)} {fault}." for fault in faults(entry, scenario)]
    return problems
