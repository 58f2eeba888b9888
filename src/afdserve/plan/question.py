"""From the flags of `afd plan` to its answer."""

import json
import math
import shlex
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from afdserve.config import GIB, suggestion
from afdserve.errors import ConfigError
from afdserve.plan.commands import HostCommands, Writer
from afdserve.plan.costs import Costs, Gpu
from afdserve.plan.fit import fit, gpu_of, measurements
from afdserve.plan.gpus import GPUS, named_in
from afdserve.plan.layouts import Layout, Plan
from afdserve.plan.load import BOTH, PREFILL, Load
from afdserve.plan.model import Model, read_model
from afdserve.plan.offload import CORES_RATE, PCIE_SHARE, Host
from afdserve.plan.plot import sweep_svg
from afdserve.plan.profile import read_profile
from afdserve.plan.report import command_lines, layout_lines, verdict, worth
from afdserve.plan.search import MOST_GPUS_WITH_HOST_MEMORY, Search
from afdserve.plan.shape import model_source
from afdserve.plan.split import Split
from afdserve.plan.tuning import DEFAULT_TUNING
from afdserve.vllm_plugin.quantised.scheme import scheme_of

PLAN_VERSION = 1
DEFAULT_GPU = GPUS["h100"]
AFD_ROWS, PLAIN_ROWS = 6, 2
BUILT_ONLY_ON_A_GPU = ("deepseek_v4",)
Fit = dict[str, Any] | None
"""How well the profiles are predicted."""


def _card(
    args: Namespace, model: Model, gpu: Gpu | None, paths: Sequence[Path], notes: list[str]
) -> tuple[Costs, Fit]:
    profiles, tuning, report = [read_profile(path) for path in paths], DEFAULT_TUNING, None
    names = sorted({profile.hardware.name for profile in profiles})
    if names and not (gpu := gpu or named_in(names[0])):
        notes.append(f"{names[0]} is taken to have an H100's links and FP8. Name a closer card.")
    gpu = gpu or DEFAULT_GPU
    found = [
        measurement
        for profile, path in zip(profiles, paths, strict=True)
        for measurement in measurements(profile, str(path), gpu)
    ]
    if names[1:]:
        raise ConfigError(f"The profiles are of {' and '.join(names)}. Give those of one GPU.")
    notes += [
        f"{path} was measured with {shlex.join(profile.flags)}. The plan takes its speed, but "
        "not what those flags do to memory."
        for profile, path in zip(profiles, paths, strict=True)
        if profile.flags
    ]
    if profiles:
        gpu, tuning = gpu_of(profiles[0], gpu), fit(found)
        report = {
            "gpu": names[0],
            "measurements": len(found),
            "largest_error": max(abs(x.error(tuning)) for x in found),
            "largest_error_before": max(abs(x.error(DEFAULT_TUNING)) for x in found),
        }
    links = args.gpus_per_host or gpu.per_host, args.network_gbps or gpu.network_gbps
    is_fp8 = args.kv_cache_dtype != "auto"
    return Costs(model.shape, gpu, args.context, *links, tuning, is_fp8), report


def _ranked(args: Namespace, plans: Iterable[tuple[Plan, float | None]]) -> dict[Layout, Plan]:
    """Each plan comes with the price of the cards that run its attention."""

    def layout(plan: Plan, price: float | None) -> Layout:
        cost = price and price * (args.gpus - plan.ffn) + (args.ffn_price or price) * plan.ffn
        own = plan.layout(args.gpus, cost)
        card = plan.parts[0].run.server.costs.gpu.name
        return (
            own._replace(name=f"{own.name}, on {card}") if args.ffn_price and not own.ffn else own
        )

    found = {layout(plan, price): plan for plan, price in plans}
    return {x: found[x] for x in sorted(found, key=worth, reverse=True)}


def _named(name: str, split: Sequence[Layout], plain: Sequence[Layout]) -> Layout:
    known = {x.name.partition(",")[0]: x for x in reversed(split)}
    known |= {x.name: x for x in reversed([*split, *plain])}
    known |= {word: own[0] for word, own in (("afd", split), ("plain", plain)) if own}
    if name not in known:
        hint = suggestion(name, known) if known else "Nothing does."
        raise ConfigError(f"No layout called {name!r} fits. {hint}")
    return known[name]


def _model_notes(args: Namespace, model: Model) -> Iterator[str]:
    yield from model.notes
    positions = model.config.get("max_position_embeddings")
    if isinstance(positions, int) and args.context > positions:
        yield f"--context is beyond the {positions} positions in config.json."
    if "auto_map" in model.config:
        yield "The checkpoint has code of its own, so vLLM may ask for --trust-remote-code."
    if "compress_ratios" in model.config and args.kv_cache_dtype == "auto":
        yield "vLLM may keep this model's cache only in FP8. Plan with --kv-cache-dtype fp8."


def _layout_notes(args: Namespace, plan: Plan, layout: Layout, hosts: int) -> Iterator[str]:
    server = plan.parts[0].run.server
    if layout.prefill_gpus:
        yield "A proxy for vLLM's NixlConnector must send each request to a prefill server first."
    elif layout.servers > 1:
        yield f"Put the {layout.servers} such servers behind a balancer."
    if hosts > 1 and not args.hosts:
        yield "--hosts puts your hosts' addresses in the commands."
    if isinstance(server, Split) and server.pool.is_far:
        yield "Set AFD_TOKEN to one secret on every host. The plan assumes RDMA between them."
    if "deepep" in layout.flags:
        yield "vLLM needs DeepEP installed for this layout."
    if layout.host_gib and plan.is_afd and args.hit_rate is None:
        yield "The hit rate is that of one recorded trace. Give --hit-rate from `afd status`."
    if layout.host_gib and not args.host_gib:
        yield f"The host needs {layout.host_gib:.0f} GiB free for experts."


def _loads_on_host(model: Model, notes: list[str]) -> bool:
    if (kind := model.config.get("model_type")) in BUILT_ONLY_ON_A_GPU:
        notes.append(f"vLLM cannot build {kind} on a CPU, so host memory cannot hold its experts.")
        return False
    try:
        if scheme := scheme_of(model.config):
            scheme.check()
    except ConfigError as reason:
        notes.append(str(reason))
        return False
    return True


def _search(args: Namespace, model: Model, notes: list[str]) -> tuple[Search, Fit, Fit]:
    costs, fitted = _card(args, model, args.gpu, args.profile, notes)
    other = _card(args, model, args.ffn_gpu, args.ffn_profile, notes) if args.ffn_price else None
    load = Load(
        args.context, args.tpot_ms / 1e3, args.phase, args.output, args.spread, args.max_batch
    )
    host = Host(
        1e9 * args.fetch_rate if args.fetch_rate else PCIE_SHARE * costs.gpu.pcie_rate,
        1e9 * args.cores_rate if args.cores_rate else CORES_RATE,
        args.hit_rate,
        GIB * (args.host_gib or math.inf),
        args.gpus <= MOST_GPUS_WITH_HOST_MEMORY and _loads_on_host(model, notes),
    )
    ffn_costs, ffn_fitted = other or (None, None)
    return Search(costs, args.gpus, load, host, ffn_costs), fitted, ffn_fitted


def _title(args: Namespace, search: Search) -> str:
    cards = search.costs.gpu.name + (
        f" and {search.ffn_costs.gpu.name}" if search.ffn_costs else ""
    )
    limit = f", {args.tpot_ms:g} ms a token" * (args.phase != PREFILL)
    return f"{args.gpus} x {cards}, context {args.context}{limit}"


def answer(args: Namespace) -> int:
    """Prints the plan. Returns 1 if nothing fits."""
    model = read_model(args.model)
    notes = list(_model_notes(args, model))
    search, fitted, ffn_fitted = _search(args, model, notes)
    cards = (search.costs, args.price), (search.ffn_costs, args.ffn_price)
    plain = _ranked(args, ((x, price) for card, price in cards if card for x in search.plain(card)))
    split = _ranked(args, ((plan, args.price) for plan in search.split()))
    sentence, chosen = verdict([*split], [*plain])
    chosen = _named(args.layout, [*split], [*plain]) if args.layout else chosen
    hosts: list[HostCommands] = []
    if chosen is not None:
        plan = (plain | split)[chosen]
        hosts = Writer(plan, model_source(args.model) or "MODEL", model, args.hosts).write()
        notes += _layout_notes(args, plan, chosen, len(hosts))
    for name, own in (("AFD", split), ("plain vLLM", plain)):
        if not own and args.phase != PREFILL:
            least = 1e3 * search.least_tpot_s(is_afd=own is split)
            notes += [f"With {name}, one request would take {least:.0f} ms a token."] * (
                least < math.inf
            )
    title, sizes = _title(args, search), model.sizes(args.context, args.kv_cache_dtype)
    if args.plot is not None:
        try:
            args.plot.write_text(sweep_svg(title, args.gpus, [*split], [*plain]))
        except OSError as error:
            raise ConfigError(f"Cannot write {args.plot}: {error.strerror}.") from None
    if args.json:
        result = {
            "version": PLAN_VERSION, "projected": True, "verdict": sentence,
            "launch": hosts[0].commands[0] if hosts else None, "fit": fitted,
            "ffn_fit": ffn_fitted, "model": sizes._asdict(), "notes": notes,
            "layout": chosen and chosen.name, "hosts": [x._asdict() for x in hosts],
            "afd": [x._asdict() for x in split], "plain": [x._asdict() for x in plain],
        }  # fmt: skip
        print(json.dumps(result, indent=2))
        return int(chosen is None)

    phase = {PREFILL: "prefill", BOTH: "prefill and decoding"}.get(args.phase, "decoding")
    print(f"Projected {phase}, not measured: {title}")
    print(
        "Experts {:.1f} GiB, other weights {:.1f} GiB, a request's cache {:.2f} GiB".format(
            *(x / GIB for x in sizes)
        )
    )
    for report in filter(None, (fitted, ffn_fitted)):
        print(
            "{gpu}: fitted to {measurements} measurements, to within {largest_error:.0%}. The "
            "built-in constants predict them to within {largest_error_before:.0%}.".format(**report)
        )
    if chosen is not None:
        shown = {*[*split][:AFD_ROWS], *[*plain][:PLAIN_ROWS], chosen}
        step = "step ms" if args.phase == PREFILL else "TPOT ms"
        print("", *layout_lines([x for x in split | plain if x in shown], step), sep="\n")
    print(f"\n{sentence}")
    if chosen is not None:
        print(f"\nTo start {chosen.name}:\n", *command_lines(hosts), sep="\n")
    if notes:
        print("", *notes, sep="\n")
    return int(chosen is None)
