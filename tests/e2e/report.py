"""A scenario's report, as JSON and as Markdown to paste into a pull request."""

import json
import math
from dataclasses import asdict, dataclass, field

from afdserve import doctor
from afdserve.backends.devices import find_accelerators
from afdserve.config import CPU

REPORT_VERSION = 1
COUNTERS = (
    "steps", "graph_steps", "split_steps", "split_graph_steps", "requests", "batches", "tokens",
    "resident_picks", "fetched_picks", "sent_picks",
)  # fmt: skip
GRAPHS = {
    CPU: "torch.compile (a CPU has no device graphs)",
    "gpu": "CUDA graphs",
    "npu": "ACL graphs",
}


@dataclass
class Report:
    """A field stays empty if the scenario did not get that far."""

    suite: str
    scenario: str
    folder: str
    problems: list = field(default_factory=list)
    signal: int | None = None
    duration_s: float = 0.0
    backend: str | None = None
    size: str | None = None
    model: str | None = None
    dtype: str | None = None
    topology: str | None = None
    execution: str | None = None
    connector: str | None = None
    transports: list = field(default_factory=list)
    device_count: int = 0
    device_names: dict = field(default_factory=dict)
    devices: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)
    launches: dict = field(default_factory=dict)
    parity: dict | None = None
    accuracy: dict | None = None
    ranks: list = field(default_factory=list)
    resident_experts: str | None = None

    @property
    def outcome(self):
        return "interrupted" if self.signal else "failed" if self.problems else "passed"

    @property
    def exit_code(self):
        return 128 + self.signal if self.signal else int(bool(self.problems))

    def describe(self, plan):
        scenario, found = plan.scenario, find_accelerators()
        self.backend, self.size, self.dtype = plan.settings.backend, plan.settings.size, plan.dtype
        self.model = plan.model if plan.full else f"seeded {self.size} {plan.suite.model}"
        self.execution = GRAPHS[self.backend] if scenario.graph else "eager"
        self.execution += ", DBO" * scenario.dbo + ", async" * scenario.async_mode
        if scenario.topology is None:
            self.devices = {"baseline": plan.baseline_devices}
        else:
            self.topology, self.connector = str(scenario.topology), scenario.connector
            self.resident_experts = scenario.resident_experts
            self.devices = {"attention": plan.attention_devices, "ffn": plan.ffn_devices}
        used = dict.fromkeys(device for listed in self.devices.values() for device in listed)
        self.device_count = len(used)
        self.device_names = {str(device): doctor.hardware(device, found).name for device in used}
        self.versions, self.overrides = doctor.versions(self.backend), plan.departures()
        if plan.full:
            self.versions["lm-eval"] = doctor.installed("lm-eval") or "not installed"

    def as_json(self):
        return {"version": REPORT_VERSION, "outcome": self.outcome, **_finite(asdict(self))}

    def _parity(self):
        if self.parity is None:
            return "not compared"
        if self.topology is None:
            return "{positions} positions recorded as the baseline".format(**self.parity)
        return (
            "largest difference {worst:.3g} (tolerance {tolerance}), mean {mean:.3g}, over "
            "{positions} positions; {diverged} requests parted early"
        ).format(**self.parity)

    def _accuracy(self):
        if self.accuracy is None:
            return None
        shown = {k: round(v, 4) if isinstance(v, float) else v for k, v in self.accuracy.items()}
        return _pairs(shown)

    def as_markdown(self):
        placed = {role: ",".join(map(str, listed)) for role, listed in self.devices.items()}
        facts = {
            "Model": self.model and f"{self.model}, {self.dtype}",
            "Back end and size": self.backend and f"{self.backend}, {self.size}",
            "Topology": self.devices and f"{self.topology or 'no AFD'}: {_pairs(placed, ' on ')}",
            "Devices": self.devices and f"{self.device_count} ({_pairs(self.device_names, ': ')})",
            "Execution": self.execution,
            "Resident experts": self.resident_experts,
            "Connector": self.connector,
            "Transport used": ", ".join(self.transports),
            "Log-probabilities": self._parity(),
            "GSM8K": self._accuracy(),
            "Overridden": _pairs(self.overrides, " = ") or "nothing",
            "Versions": _pairs(self.versions),
            "Duration": f"{self.duration_s:.0f} s",
        }
        lines = [f"### {self.suite}[{self.scenario}]: {self.outcome}", ""]
        lines += _table(["", ""], [(name, value) for name, value in facts.items() if value])
        if self.ranks:
            rows = [
                [f"{entry['role']} {entry['rank']}", *(entry.get(name, "") for name in COUNTERS)]
                for entry in self.ranks
            ]
            lines += _table(["rank", *COUNTERS], rows)
        if self.problems:
            lines += ["Problems:", "", "```", *self.problems, "```", ""]
        return "\n".join(lines)

    def write(self, folder):
        text = json.dumps(self.as_json(), indent=2, allow_nan=False)
        (folder / "report.json").write_text(f"{text}\n")
        (folder / "report.md").write_text(self.as_markdown(), encoding="utf-8")


def _finite(value):
    """JSON has no NaN or infinity, so they are written as strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _pairs(values, between=" "):
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def _table(head, rows):
    rows = [head, ["---"] * len(head), *rows]
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in rows]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]
