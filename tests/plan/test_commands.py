"""The printed commands are accepted, and between them start every rank once."""

import itertools
import json
import shlex

import pytest

from afdserve import cli
from afdserve.backends.devices import Accelerators
from afdserve.plan.gpus import GPUS, key_of
from afdserve.vllm_plugin.command_lines import AFD, VLLM
from tests.plan.configs import DEEPSEEK_V3, KINDS, QWEN3_6, QWEN3_30B, SMALL, data, plan_json

CASES = [
    "--gpus 1 --gpu rtx4090 --tpot-ms 9000",
    "--gpus 2 --gpu rtx5090 --tpot-ms 9000",
    "--gpus 1 --gpu rtx4090 --tpot-ms 9000 --host-gib 46",
    "--gpus 8 --kv-cache-dtype fp8",
    "--gpus 20 --tpot-ms 200 --context 1024",
    "--gpus 12 --gpu gb200 --phase prefill",
    "--gpus 8 --gpu gb200 --phase both --tpot-ms 200",
    "--gpus 12 --gpu h20 --price 1 --ffn-gpu b200 --ffn-price 3 --tpot-ms 200",
]


def words_of(command):
    """Without the variables before them, which are returned too."""
    words = shlex.split(command)
    variables = [x.split("=") for x in itertools.takewhile(lambda x: "=" in x, words)]
    return words[len(variables) :], dict(variables)


def value(words, flag, default):
    return type(default)(words[words.index(flag) + 1]) if flag in words else default


@pytest.fixture
def deployment(monkeypatch):
    """What `afd serve` would start for a command, on a host with so many GPUs."""
    started = []
    monkeypatch.setenv("AFD_TOKEN", "a secret for this test")
    monkeypatch.setattr("afdserve.launch.serve.serve", lambda own: started.append(own) or 0)

    def of(words, gpus):
        found = Accelerators("gpu", gpus)
        monkeypatch.setattr("afdserve.backends.devices.find_accelerators", lambda: found)
        assert cli.main([*words[1:], "--load-format", "dummy"]) == 0, words
        return started.pop()

    return of


def vllm_lines(result, deployment):
    """Checks the chosen layout's commands, and yields the arguments that vLLM gets for them."""
    layout = next(x for x in result["afd"] + result["plain"] if x["name"] == result["layout"])
    attention, listening, dialled, engines = 0, [], set(), []
    for host in result["hosts"]:
        gpus, taken, ports = GPUS[key_of(host["gpu"].removesuffix(" (FFN)"))].per_host, [], []
        for words, variables in map(words_of, host["commands"]):
            if (command_name := words[0]) == "afd":
                own = deployment(words, gpus)
                words = own.attention and own.attention.command[len(VLLM) - 1 :]
                settings = json.loads(value(words or [], "--additional-config", "{}"))
                devices = settings.get("afd", {}).get("attention_devices")
                cards = [value(launch.command, "--device", "") for launch in own.ffn.values()]
                taken += [int(card) for card in cards if card != "cpu"]
                ports += [own.config.endpoint(rank).port for rank in own.ffn]
                if own.config.ffn_endpoints:
                    listening += [(host["host"], own.config.endpoint(x).port) for x in own.ffn]
                    here = {"127.0.0.1": host["host"]}
                    dialled |= {(here.get(at, at), port) for at, port in own.config.ffn_endpoints}
            if not words:
                continue
            tp, dp = (value(words, f"--{x}-parallel-size", 1) for x in ("tensor", "data"))
            local = value(words, "--data-parallel-size-local", dp)
            if command_name == "vllm":
                first = int(variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
                stages, hosts = (
                    value(words, x, 1) for x in ("--pipeline-parallel-size", "--nnodes")
                )
                devices = range(first, first + tp * local * stages // hosts)
            if local < dp:
                head = [value(words, f"--data-parallel-{x}", "") for x in ("address", "rpc-port")]
                start = value(words, "--data-parallel-start-rank", 0)
                engines += [(*head, dp, rank) for rank in range(start, start + local)]
            taken += devices
            attention += len(devices)
            ports += [value(words, "--port", 8000)] * ("--headless" not in words)
            yield words[2:]
        assert len(set(taken)) == len(taken) and max(taken) < gpus, host
        assert len(set(ports)) == len(ports), host
    assert attention == layout["attention"] and sorted(listening) == sorted(dialled)
    assert sorted(engines) == sorted({(*x[:3], rank) for x in engines for rank in range(x[2])})


def each_kind_of_layout(capsys, model, line):
    """The best on each side, one with separate prefill servers, and the largest pool."""
    result = plan_json(capsys, model, line)
    chosen = [
        *(side[:1] for side in (result["afd"], result["plain"])),
        *([x for x in result[side] if x["prefill_gpus"]][:1] for side in ("afd", "plain")),
        sorted(result["afd"], key=lambda x: (x["servers"], -x["tokens_per_gpu_s"]))[:1],
    ]
    for name in sorted({x["name"] for own in chosen for x in own}):
        yield plan_json(capsys, model, line, "--layout", name)


@pytest.mark.parametrize(
    ("config", "line"),
    [
        *((QWEN3_30B, line) for line in CASES),
        (DEEPSEEK_V3, "--gpus 32 --tpot-ms 200"),
        (DEEPSEEK_V3, "--gpus 16 --phase prefill"),
        ({"text_config": QWEN3_6}, "--gpus 12"),
        (SMALL | KINDS["sparse"], "--gpus 4 --gpus-per-host 2"),
    ],
)
def test_every_rank_is_started_once(folder, capsys, deployment, config, line):
    results = list(each_kind_of_layout(capsys, folder(config), line))
    assert len(results) >= 2 and all([*vllm_lines(result, deployment)] for result in results)


def test_the_text_has_the_same_commands_with_the_users_addresses(plan):
    line = "--gpus 2 --gpus-per-host 1 --layout 1A1F --hosts 192.0.2.1,2001:db8::1"
    hosts = json.loads(plan(QWEN3_30B, f"{line} --json")[1])["hosts"]
    text = plan(QWEN3_30B, line)[1]
    assert all(f"# {x['host']}: H100\n  {x['commands'][0]}\n" in text for x in hosts)
    assert text.count("[2001:db8::1]:1239") == 2 and "AFD_TOKEN" in text


@pytest.mark.slow
def test_vllm_parses_the_commands_for_todays_models(capsys, deployment):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    models = sorted(path.parent for path in data("models").glob("*/config.json"))
    parser, parsed = FlexibleArgumentParser(), set()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    for model, line in itertools.product(models, [*CASES, "--gpus 64 --gpu h200 --tpot-ms 200"]):
        for result in each_kind_of_layout(capsys, model, line):
            for words in vllm_lines(result, deployment):
                assert parser.parse_args(["serve", *words]).model_tag == str(model)
                parsed.add(model)
    assert sorted(parsed) == models


@pytest.mark.slow
@pytest.mark.engine
def test_a_plan_for_two_hosts_serves_in_network_namespaces(checkpoint, capsys, monkeypatch):
    from tests.integration.servers import SMALL as SHRUNK
    from tests.integration.servers import Servers
    from tests.integration.test_namespaces import Hosts

    monkeypatch.setenv("AFD_TOKEN", "a secret for this test")
    model = checkpoint("qwen3_moe")
    with Hosts(2) as hosts, Servers() as servers:
        line = "--gpus 4 --gpus-per-host 2 --context 128 --max-batch 8 --layout 3A1F"
        result = plan_json(capsys, model, f"{line} --hosts {hosts.address(0)},{hosts.address(1)}")
        for number, host in enumerate(result["hosts"]):
            for at, command in enumerate(host["commands"]):
                words = shlex.split(command)[1:]
                for flag in {"--attention-devices", "--ffn-devices"} & {*words}:
                    words[words.index(flag) + 1] = "cpu"
                command = hosts.on(number, [*AFD, *words, *SHRUNK])
                servers.start(f"host {number}.{at}", command, VLLM_HOST_IP=host["host"])
        servers.port, servers.url = 8000, "http://127.0.0.1:8000"

        def check():
            servers.wait(servers.healthy)
            servers.assert_matches_transformers(model, engines=3)

        hosts.run(0, check)
