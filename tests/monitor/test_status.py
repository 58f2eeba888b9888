"""What status, metrics and readiness say while shards come and go."""

import msgspec
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from afdserve import cli
from afdserve.exchange.control.messages import StepCounters
from afdserve.ffn import callers
from afdserve.monitor import status_table
from afdserve.monitor.metrics import Scrape, attention_metrics, ffn_metrics
from afdserve.monitor.server import cause_of_unreadiness, server_status
from afdserve.monitor.status_table import print_status, slow_side
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

ODD_NAME = '[red]a"b\\\n\x1b[2J'


def scraped(metrics):
    registry = CollectorRegistry()
    registry.register(Scrape(metrics))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {sample.name: sample for family in families for sample in family.samples}


def own_metrics(exchange):
    server = exchange.caller.server
    samples = scraped(lambda: attention_metrics(server_status(exchange.config, server), server))
    return {name.removeprefix("afd_attention_"): x.value for name, x in samples.items()}


def unready(exchange):
    return cause_of_unreadiness(exchange.config, exchange.caller.server)


def test_a_tenants_name_is_only_data(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with Deployment() as d:
        d.ffn()
        assert_answers(exchange := d.attention(tenant=ODD_NAME), 5)
        status = d.status()
    assert status.of("attention")[0]["tenant"] == ODD_NAME
    tokens = scraped(lambda: ffn_metrics(status))["afd_ffn_tenant_tokens_total"]
    assert (tokens.labels["tenant"], tokens.value) == (ODD_NAME, 5)
    print_status(status)
    assert capsys.readouterr().out.count('[red]a"b\\\\n\\x1b[2J') == 2
    assert str(exchange.caller).isprintable()


def test_a_models_path_of_any_length_and_bytes_will_do_as_a_name():
    with Deployment() as d:
        d.ffn()
        d.config = msgspec.structs.replace(d.config, tenant="/a" * 200 + "/caf\udce9")
        exchange = toy.Exchange(d.config, toy.IDENTITY, 0, toy.CPU)
        d.callback(exchange.close)
        exchange.connect()
        assert d.status().of("attention")[0]["tenant"].endswith("/a/caf\\udce9")


def test_counters_outlast_every_ffn_rank_and_readiness_follows_the_shards():
    with Deployment() as d:
        first, exchange = d.ffn(), d.attention(connect=False)
        assert unready(exchange) == "Attention rank 0 is starting."
        exchange.connect()
        exchange.ready = True
        assert_answers(exchange, 5)
        before = eventually(lambda: (now := own_metrics(exchange))["answer_seconds_total"] and now)
        assert not unready(exchange) and before["sent_picks_total"] == 5 * toy.TOP_K

        first.stop()
        assert eventually(lambda: unready(exchange)).startswith("Shard 0 is not served.")
        assert own_metrics(exchange) == {**before, "unserved_shards": 1}

        d.ffn()
        eventually(lambda: not unready(exchange))
        assert own_metrics(exchange) == before
        assert_answers(exchange, 5)
        eventually(
            lambda: own_metrics(exchange)["answer_seconds_total"] > before["answer_seconds_total"]
        )


@pytest.mark.parametrize(
    ("returns_with", "problem"),
    [
        ({"identity": msgspec.structs.replace(toy.IDENTITY, checkpoint="x")}, "checkpoint differs"),
        ({"num_ffn_ranks": 2}, "num_ffn_ranks differs"),
        ({"connector_extra_config": {"max_lanes": 1}}, "limit of 1 lanes"),
    ],
)
def test_a_ready_rank_that_a_server_cannot_use_does_not_serve(returns_with, problem):
    with Deployment() as d:
        first, exchange = d.ffn(), d.attention(lanes=2, tenant="chat")
        first.stop()
        eventually(lambda: unready(exchange))
        d.ffn(**returns_with)
        line = eventually(lambda: [x for x in d.status().explain() if problem in x])[0]
        assert line.startswith("Shard 0 is not served. Attention rank 0 of 'chat' cannot use FFN")
        assert problem in unready(exchange) and own_metrics(exchange)["unserved_shards"] == 1
        assert cli.main(["status", "--json", "--afd-port", str(d.config.port)]) == 1
        assert 0 not in d.status().of_server("another").unserved_shards


def test_a_complaint_is_forgotten(monkeypatch):
    known, caller = callers.Callers(), callers.Caller(0, "host", 1, "server")
    beat = callers.Heartbeat(True, [], StepCounters())
    for pid in range(callers.MAX_COMPLAINTS + 1):
        known.complain(msgspec.structs.replace(caller, pid=pid), beat)
    assert len(known.entries()) == callers.MAX_COMPLAINTS
    later = callers.time.monotonic() + callers.COMPLAINT_S
    monkeypatch.setattr(callers, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert known.entries() == []


def test_the_slow_side_is_that_of_the_last_moments(capsys, monkeypatch):
    monkeypatch.setattr(status_table, "WINDOW_S", 0)
    with Deployment() as d:
        d.ffn()
        earlier = d.status()
        assert_answers(d.attention(), 5)
        status = eventually(lambda: (now := d.status()).of("ffn")[0]["answer_seconds"] and now)
        assert cli.main(["status", "--afd-port", str(d.config.port)]) == 0
    assert capsys.readouterr().out.endswith("Every shard is served.\nNo traffic.\n")
    assert slow_side(status, earlier).startswith("Slow side: FFN rank 0.")
    lagging = status._replace(ranks=[{**entry, "attention_seconds": 99} for entry in status.ranks])
    assert slow_side(lagging, earlier).startswith("Slow side: attention.")
