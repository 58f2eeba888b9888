"""One scenario under one set of settings: its model, topology and devices, all validated."""

import itertools
from dataclasses import dataclass, fields, replace

from afdserve.config import CPU, parse_config
from afdserve.doctor import Needs
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import without_flags
from tests.e2e.settings import GSM8K_LIMIT, GSM8K_THRESHOLD, Settings, SetupError
from tests.e2e.suites import Scenario, Suite, Topology

PLANTS = ("wrong-expert", "never-split", "kill-ffn")
OWN_FLAGS = (
    "--additional-config", "--data-parallel-size", "--dtype", "--host", "--port",
    "--tensor-parallel-size",
)  # fmt: skip


@dataclass(frozen=True)
class Overrides:
    """Departures from the table, for one run. The report lists them."""

    connector: str | None = None
    topology: str | None = None
    async_mode: bool | None = None
    tensor_parallel_size: int | None = None
    dtype: str | None = None
    vllm_flags: tuple[str, ...] = ()
    plant: str | None = None


@dataclass(frozen=True)
class Plan:
    suite: Suite
    scenario: Scenario
    """With the overrides applied."""
    settings: Settings
    overrides: Overrides
    attention_devices: tuple
    ffn_devices: tuple
    baseline_devices: tuple

    @property
    def full(self):
        return self.settings.size == "full"

    @property
    def model(self):
        """The real checkpoint, which only a full-size run serves."""
        return self.settings.model or self.suite.model

    @property
    def dtype(self):
        return self.overrides.dtype or ("float32" if self.settings.backend == CPU else "bfloat16")

    @property
    def tensor_parallel_size(self):
        return self.overrides.tensor_parallel_size or 1

    @property
    def engines(self):
        return len(self.attention_devices) // self.tensor_parallel_size or 1

    @property
    def shares_a_card(self):
        cards = [device for device in self.attention_devices + self.ffn_devices if device != CPU]
        return len(set(cards)) < len(cards)

    @property
    def timeout_s(self):
        """For each stage: a download, a start-up, the prompts, or seven GSM8K samples."""
        return self.settings.timeout_s or (3600.0 if self.full else 900.0)

    def needs(self):
        limit = self.settings.gsm8k_limit
        return Needs(
            self.settings.backend,
            self.attention_devices,
            self.ffn_devices,
            self.baseline_devices,
            model=self.model if self.full else None,
            dtype=self.dtype,
            gsm8k_samples=(1 if limit == "all" else limit) if self.full else None,
            gsm8k_dir=self.settings.gsm8k_dir,
        )

    def departures(self):
        """Everything that makes this run something other than the scenario in the table."""
        given = {item.name: getattr(self.overrides, item.name) for item in fields(Overrides)}
        found = {name: value for name, value in given.items() if value not in (None, ())}
        if self.scenario.topology != self.suite.scenario(self.scenario.name).topology:
            found["topology"] = str(self.scenario.topology)
        if self.full:
            defaults = {
                "model": (self.model, self.suite.model),
                "AFD_GSM8K_LIMIT": (self.settings.gsm8k_limit, GSM8K_LIMIT),
                "AFD_GSM8K_THRESHOLD": (self.settings.gsm8k_threshold, GSM8K_THRESHOLD),
            }
            found |= {name: now for name, (now, usual) in defaults.items() if now != usual}
        return found


def _topology(scenario, settings, overrides):
    if overrides.topology is not None:
        return Topology.parse(overrides.topology)
    if not scenario.sized_by_devices:
        return scenario.topology
    lists = settings.attention_devices, settings.ffn_devices
    return Topology(
        *(
            usual if listed in ((), (CPU,)) else len(listed)
            for listed, usual in zip(lists, scenario.topology, strict=True)
        )
    )


def _assign_devices(settings, scenario):
    """Attention takes the first devices and FFN the next, unless a role has its own list."""
    topology = scenario.topology
    own = {"ATTENTION": settings.attention_devices, "FFN": settings.ffn_devices}
    unclaimed = (i for i in itertools.count() if not any(i in listed for listed in own.values()))
    assigned, problems = [], []
    for (role, listed), ranks, start in zip(
        own.items(), topology, (0, topology.attention), strict=True
    ):
        variable = f"AFD_E2E_{role}_DEVICES" if listed else "AFD_E2E_DEVICES"
        listed, start = (listed, 0) if listed else (settings.devices, start)
        if settings.backend == CPU or listed == (CPU,) or (role == "FFN" and scenario.resident):
            listed = (CPU,) * (start + ranks)
        elif not listed:
            listed, start = tuple(itertools.islice(unclaimed, ranks)), 0
        if len(listed) < start + ranks:
            shares_the_list = variable == "AFD_E2E_DEVICES" and not scenario.resident
            needed = sum(topology) if shares_the_list else ranks
            problems.append(
                f"{variable} lists {len(listed)} devices, and {topology} needs {needed} there. "
                "List more; a repeated index shares a card."
            )
        assigned.append(listed[start : start + ranks])
    return *assigned, list(dict.fromkeys(problems))


def _resident_obstacle(scenario, settings, overrides, connector):
    """Why no experts can be resident, and the fix; or None."""
    if settings.backend == "npu":
        return "cannot run on Ascend, which has only the collective connector. Use cpu or gpu."
    if connector == "collective":
        return "cannot keep experts with the collective connector. Choose another connector."
    if scenario.topology.ffn > 1:
        return f"needs one FFN rank, and {scenario.topology} has more. Change the topology."
    if settings.backend == "gpu" and overrides.dtype == "float32":
        return "cannot keep float32 experts on a GPU. Use bfloat16 or float16."
    return None


def _override_problems(scenario, settings, overrides):
    plant, tensor = overrides.plant, overrides.tensor_parallel_size
    if without_flags(overrides.vllm_flags, OWN_FLAGS) != list(overrides.vllm_flags):
        yield f"The runner sets {', '.join(OWN_FLAGS)} itself. Use its own options for those."
    if scenario.topology is None:
        if replace(overrides, dtype=None, vllm_flags=()) != Overrides():
            yield f"{scenario.name} runs no AFD. Drop the overrides, or choose an AFD scenario."
        return
    if tensor is not None and (tensor < 1 or scenario.topology.attention % tensor):
        yield (
            f"The attention ranks of {scenario.topology} do not divide into tensor-parallel "
            f"groups of {tensor}. Change one of them."
        )
    if plant == "wrong-expert" and settings.size == "full":
        yield "A wrong expert is planted in a seeded checkpoint. Set AFD_E2E_SIZE to mini or wide."
    if plant == "never-split" and not scenario.dbo:
        yield f"{scenario.name} never splits anyway. Plant never-split in a DBO scenario."
    asked = {"connector": scenario.connector, "async": scenario.async_mode or None}
    try:
        connector = parse_config(asked).connector
    except ConfigError as error:
        connector = None
        yield str(error)
    if scenario.resident and (why := _resident_obstacle(scenario, settings, overrides, connector)):
        yield f"{scenario.name} {why}"


def make_plan(suite, scenario, settings, overrides):
    """Raises SetupError with every problem."""
    attention, ffn, problems = (), (), []
    if scenario.topology is not None:
        connector = overrides.connector or scenario.connector
        scenario = replace(
            scenario,
            topology=_topology(scenario, settings, overrides),
            graph=scenario.graph and not (scenario.resident and settings.backend == CPU),
            connector=connector,
            async_mode=bool(overrides.async_mode or scenario.async_mode),
        )
        attention, ffn, problems = _assign_devices(settings, scenario)
    problems += _override_problems(scenario, settings, overrides)

    first = (settings.attention_devices or settings.devices or (0,))[:1]
    baseline = (CPU,) if settings.backend == CPU else settings.baseline_devices or first
    if settings.backend != CPU and CPU in attention + baseline:
        problems.append(
            f"With AFD_E2E_BACKEND={settings.backend} only FFN ranks can be on the CPU. List "
            "accelerators for the rest, or set AFD_E2E_BACKEND=cpu."
        )
    if len(set(baseline)) < len(baseline):
        problems.append("Plain vLLM cannot share a card. List each AFD_E2E_BASELINE_DEVICES once.")
    if problems:
        raise SetupError(problems)
    return Plan(suite, scenario, settings, overrides, attention, ffn, baseline)
