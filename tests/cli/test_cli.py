"""The `afd` command up to the point where it would start processes."""

import argparse
import json
import socket
import subprocess
import sys

import pytest

from afdserve import cli
from afdserve.backends import devices
from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.launch import ffn, serve
from afdserve.vllm_plugin.command_lines import AFD, ffn_host_command, plugin_environment
from tests.cli.conftest import settings, value
from tests.toy import Deployment, assert_answers, free_ports


def test_the_default_is_1a1f_on_loopback_and_the_cpu(plan):
    deployment = plan("")
    assert deployment.http == ("127.0.0.1", 8000) and list(deployment.ffn) == [0]
    assert settings(deployment.attention).attention_devices == ("cpu",)
    assert value(deployment.ffn[0], "--device") == "cpu"


@pytest.mark.parametrize(
    ("line", "gpus", "attention", "ffn"),
    [
        ("--attention 2 --ffn 2", 8, (0, 1), (2, 3)),
        ("", 1, (0,), ("cpu",)),
        ("--ffn-devices 0", 1, (0,), (0,)),
        ("--attention-devices 2, 3 --ffn-devices 0 , 1", 4, (2, 3), (0, 1)),
        ("--attention 2 --ffn-devices 0", 3, (1, 2), (0,)),
        ("--ffn 2 --ffn-devices cpu", 1, (0,), ("cpu", "cpu")),
        ("-dp 4 --data-parallel-rank 2", 2, (0,), (1,)),
        ("--ffn 1 --ffn-replicas 2", 4, (0,), (1, 2)),
    ],
)
def test_attention_takes_the_first_devices_and_ffn_the_next(plan, line, gpus, attention, ffn):
    deployment = plan(line, gpus)
    assert settings(deployment.attention).attention_devices == attention
    assert tuple(value(x, "--device") for x in deployment.ffn.values()) == tuple(map(str, ffn))


def test_cpu_experts_beside_a_gpu_keep_the_checkpoints_dtype(plan):
    deployment = plan("--ffn-devices cpu", gpus=1)
    assert deployment.ffn[0].env[devices.FORCE_CPU] == devices.KEEP_DTYPE
    assert deployment.attention.env == {}


def test_attention_counts_dp_times_tp_and_other_flags_reach_both_roles(plan):
    deployment = plan("--attention 4 -tp 2 --async --enable-dbo --dtype half --async-scheduling")
    assert value(deployment.attention, "--data-parallel-size") == "2"
    assert settings(deployment.attention).enable_dbo and settings(deployment.ffn[0]).async_mode
    for launch in (deployment.attention, deployment.ffn[0]):
        assert value(launch, "--dtype") == "half" and "--async-scheduling" in launch.command


def test_one_device_serves_for_all_of_a_tensor_parallel_group(plan):
    attention = plan("--attention-devices cpu -tp 2").attention
    assert value(attention, "--data-parallel-size") == "1"
    assert settings(attention).attention_devices == ("cpu", "cpu")


def test_nccl_is_told_when_the_roles_share_a_card(plan):
    shared = plan("--connector collective", gpus=1)
    assert shared.attention.env["NCCL_HOSTID"] != shared.ffn[0].env["NCCL_HOSTID"]
    assert plan("--connector collective", gpus=2).attention.env == {}


def test_one_host_may_start_only_one_role(plan):
    assert plan("--ffn 0 --ffn-endpoints a:1,b:1").ffn == {}
    experts = plan("--attention 0 --ffn 16 --ffn-ranks 8-15", gpus=8)
    assert experts.attention is None and experts.http is None
    assert {rank: value(x, "--device") for rank, x in experts.ffn.items()} == {
        8 + device: str(device) for device in range(8)
    }


def test_an_ffn_launch_line_starts_a_rank_for_each_dp_tp_device(plan):
    afd = {"afd_role": "ffn", "connector": "P2pNcclAFDConnector"}
    written = ["M", "--port=9000", "-dp", "2", "-tp", "2", "--enable-dbo", "--dtype", "half"]
    written += ["--additional-config", json.dumps({"afd": afd})]
    args = argparse.Namespace(
        model_tag="M", host=None, port=9000, data_parallel_size=2, tensor_parallel_size=2,
        data_parallel_size_local=None, device_ids=None, nnodes=1, additional_config={"afd": afd},
    )  # fmt: skip
    deployment = plan(ffn_host_command(args, parse_config(afd), written)[len(AFD) :], gpus=4)
    assert deployment.attention is None and deployment.ffn_http.port == 9000
    assert [value(x, "--device") for x in deployment.ffn.values()] == ["0", "1", "2", "3"]
    assert settings(deployment.ffn[3]).num_ffn_ranks == 4
    assert value(deployment.ffn[3], "--dtype") == "half"


@pytest.mark.parametrize(
    ("spread", "ranks"),
    [
        ({"nnodes": 2, "node_rank": 1}, [4, 5, 6, 7]),
        ({"nnodes": 1, "data_parallel_size_local": 1, "data_parallel_start_rank": 3}, [6, 7]),
    ],
)
def test_an_ffn_launch_line_for_several_hosts_starts_this_hosts_part(plan, spread, ranks):
    afd = {"role": "ffn"}
    args = argparse.Namespace(
        model_tag="M", port=8000, data_parallel_size=4, tensor_parallel_size=2, device_ids=None,
        additional_config={"afd": afd}, **spread,
    )  # fmt: skip
    written = ["M", "--nnodes", str(args.nnodes)]
    deployment = plan(ffn_host_command(args, parse_config(afd), written)[len(AFD) :], gpus=4)
    assert list(deployment.ffn) == ranks and deployment.config.num_ffn_ranks == 8


def test_ranks_that_span_hosts_need_their_list(refusal, monkeypatch):
    def not_here(endpoint, flag):
        raise ConfigError("Cannot listen.")

    monkeypatch.setattr(serve, "check_free", not_here)
    assert "the list ffn_endpoints" in refusal("serve M --attention 0 --ffn 4 --ffn-ranks 2-3")


def test_other_plugins_stay_switched_on():
    assert plugin_environment({"VLLM_PLUGINS": "ascend"})["VLLM_PLUGINS"] == "afd,ascend"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve M --ffn-devices 99", "Device 99 does not exist"),
        ("ffn M --device 99", "Device 99 does not exist"),
        ("ffn M --device 0,1", "one index or cpu"),
        ("ffn M --rank 2 --ffn 2", "--rank 2 is beyond"),
        ("serve M --attention 3 -tp 2", "--attention counts"),
        ("serve M --attention two", "not a number"),
        ("serve M --ffn 3 --ffn-devices cpu,cpu", "2 devices for 3 ranks"),
        ("serve M --attention 0 --ffn 0", "nothing to start"),
        ("serve M --ffn 2 --ffn-ranks 0-2", "names rank 2"),
        ("serve M --connector locale", "Did you mean 'local'"),
        ("serve M --additional-config {afd}", "not JSON"),
        ('serve M --additional-config {"afd":{"rolle":1}}', "Did you mean 'role'"),
        ("serve M --afd-host 0.0.0.0", "needs a shared secret"),
        ("serve --dtype half M", "model before any flag"),
        ("serve M --additional-config.afd.async true", "without dots"),
        ("serve M --device-ids=2,3", "Use --attention-devices"),
        ("serve M --enable-eplb", "--enable-eplb cannot work"),
        ("ffn M -pp 2", "--pipeline-parallel-size above 1"),
        ("serve M --dtpye half", "did you mean --dtype?"),
        ("serve M -tp 16 --nnodes 2", "does not take --nnodes"),
        ("serve M -dp 2 -tp 8 -n=2", "does not take --nnodes"),
        ("serve M --attention-devices cpu,cpu,cpu -tp 2", "--attention counts"),
        ("serve M --uds api.sock", "Use --host and --port"),
        ("serve M -dp 2 --data_parallel_size_local 0", "no attention rank"),
        ("serve M --host 127.0..1", "not a host name"),
        ("status --ffn-endpoints 127.0..1:1239", "not a host name"),
        ('serve M --additional-config {"async":true}', 'belongs under "afd"'),
        ('serve M --additional-config {"afd":{"lane_tokens":8}}', 'under "connector_extra'),
        ('serve M --additional-config {"afd":{"role":"ffn"}}', "add --attention 0"),
        ("status --jsno", "See `afd status --help`"),
    ],
)
def test_mistakes_end_with_one_line(refusal, line, complaint):
    assert complaint in refusal(line)


@pytest.mark.parametrize(("taken", "flag"), [(0, "--port"), (2, "--afd-port")])
def test_a_port_in_use_is_refused_before_anything_starts(capsys, taken, flag):
    port = free_ports(3)
    with socket.create_server(("127.0.0.1", port + taken)):
        assert cli.main(f"serve M --ffn 2 --port {port} --afd-port {port + 1}".split()) == 2
    error = capsys.readouterr().err
    assert f"Port {port + taken} " in error and f"with {flag}." in error


def test_status_exits_0_only_when_every_shard_is_served(capsys):
    with Deployment(num_ffn_ranks=2) as d:
        line = ["status", "--afd-port", str(d.config.port)]
        assert cli.main(line) == 1
        d.ffn(1)
        assert cli.main(line) == 1
        assert "Shard 0 is not served." in capsys.readouterr().out
        d.ffn(0)
        assert_answers(d.attention(), 5)
        assert cli.main([*line, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    attention, *ffn = status["ranks"]
    common = {"role", "rank", "host", "pid", "state"}
    counters = {"steps", "graph_steps", "split_steps", "split_graph_steps"}
    assert status["version"] == 1 and common | counters | {"transports"} <= attention.keys()
    for shard, entry in enumerate(ffn):
        assert common | {"requests", "batches", "tokens"} <= entry.keys()
        assert (entry["shard"], entry["mode"], entry["state"]) == (shard, "sync", "ready")


def test_the_command_and_the_entry_points_import_neither_torch_nor_vllm():
    script = (
        "import sys, afdserve.cli, afdserve.launch.serve, afdserve.vllm_plugin;"
        "afdserve.cli.build_parser(); print({'torch', 'vllm', 'cuda', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_flags_may_repair_the_additional_config_and_a_null_alias_changes_nothing(plan):
    afd = {"port": 4000, "afd_port": None, "connector": "collective", "ffn_replicas": 2}
    line = ["serve", "M", "--additional-config", json.dumps({"afd": afd}), "--connector", "auto"]
    config = settings(plan(line).attention)
    assert (config.port, config.connector, config.ffn_replicas) == (4000, "auto", 2)


@pytest.mark.parametrize("flag", ["--ssl-certfile c", "--ssl_certfile=c"])
def test_tls_is_seen_in_any_spelling(plan, flag):
    assert plan(flag).tls and not plan("").tls


def test_one_rank_counts_the_shards_as_afd_serve_does(plan, monkeypatch):
    configs, endpoints = [], "--ffn-endpoints a:1,b:1,c:1,d:1 --ffn-replicas 2"
    monkeypatch.setattr(
        ffn, "run_ffn_rank", lambda config, *_: configs.append(config) or sys.exit()
    )
    with pytest.raises(SystemExit):
        cli.main(f"ffn M {endpoints}".split())
    assert configs[0].num_ffn_ranks == plan(endpoints).config.num_ffn_ranks == 2


def test_ports_are_checked_where_the_ranks_bind(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = f"serve M --attention 0 --ffn-endpoints pool:{port} --afd-bind-host 127.0.0.1"
        assert f"Port {port} on 127.0.0.1 is in use" in refusal(line)
