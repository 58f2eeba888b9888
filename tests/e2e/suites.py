"""The table of suites and scenarios. A new model is one entry here and one tiny test file."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from afdserve.config import ASYNC_CONNECTOR, MAX_FFN_RANKS
from afdserve.errors import ConfigError


class Topology(NamedTuple):
    attention: int
    """Data-parallel size times tensor-parallel size."""
    ffn: int

    def __str__(self):
        return f"{self.attention}A{self.ffn}F"

    @classmethod
    def parse(cls, text):
        found = re.fullmatch(r"([1-9]\d{0,2})A([1-9]\d{0,2})F", text.strip().upper())
        if found is None or int(found[2]) > MAX_FFN_RANKS:
            raise ConfigError(
                f"{text!r} is not a topology. Write it like 2A1F, with at least one attention "
                f"rank and 1 to {MAX_FFN_RANKS} FFN ranks."
            )
        return cls(int(found[1]), int(found[2]))


@dataclass(frozen=True)
class Scenario:
    name: str
    topology: Topology | None
    """None serves the model without AFD."""
    graph: bool = False
    dbo: bool = False
    gate: bool = True
    connector: str = "auto"
    async_mode: bool = False
    attention_first: bool = False
    sized_by_devices: bool = False
    """A role's own list of devices sets its number of ranks."""
    resident_experts: str = "0"
    """With any, the FFN rank is on the CPU whatever the back end."""

    @property
    def resident(self):
        return self.resident_experts != "0"

    def gates(self, backend):
        return self.gate and not (self.resident and backend == "npu")


@dataclass(frozen=True)
class Suite:
    name: str
    """Also the architecture's name in `checkpoints.py`."""
    model: str
    scenarios: tuple[Scenario, ...]
    flags: tuple[str, ...] = ()
    backend_flags: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def scenario(self, name):
        for scenario in self.scenarios:
            if scenario.name == name:
                return scenario
        known = ", ".join(scenario.name for scenario in self.scenarios)
        raise ConfigError(f"{self.name} has no scenario {name!r}. Choose from {known}.")

    def node(self, scenario):
        return (
            f"tests/e2e/models/{self.name}/test_{self.name}.py::test_{self.name}[{scenario.name}]"
        )


BASELINE = Scenario("baseline-graph", None, graph=True)
RESIDENT = Scenario("afd-resident", Topology(2, 1), graph=True, resident_experts="20%")
ASYNC_CAM = Scenario(
    "async-cam-eager",
    Topology(2, 2),
    gate=False,
    connector=ASYNC_CONNECTOR,
    async_mode=True,
    attention_first=True,
    sized_by_devices=True,
)


def _split(topology):
    return (
        Scenario("afd-eager", topology),
        Scenario("afd-graph", topology, graph=True),
        Scenario("afd-graph-dbo", topology, graph=True, dbo=True),
    )


def _local_only(topology):
    suffix = str(topology).lower()
    return [replace(one, name=f"{one.name}-{suffix}", gate=False) for one in _split(topology)]


SUITES = {
    suite.name: suite
    for suite in (
        Suite(
            "deepseek_v2_lite",
            "deepseek-ai/DeepSeek-V2-Lite",
            (BASELINE, *_split(Topology(2, 2)), RESIDENT, ASYNC_CAM, *_local_only(Topology(2, 1))),
        ),
        Suite("qwen3_moe", "Qwen/Qwen3-30B-A3B", (BASELINE, *_split(Topology(2, 1)), RESIDENT)),
        Suite(
            "qwen3_6",
            "Qwen/Qwen3.6-35B-A3B",
            (BASELINE, *_split(Topology(2, 1)), RESIDENT),
            flags=("--language-model-only",),
            backend_flags={"gpu": ("--gdn-prefill-backend", "triton")},
        ),
        Suite(
            "granite_moe",
            "ibm-granite/granite-3.1-1b-a400m-instruct",
            (BASELINE, *_split(Topology(2, 1)), RESIDENT, ASYNC_CAM),
        ),
    )
}
