"""Resident experts between a real exchange and a real FFN rank, with the toy model."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import torch

from afdserve.attention.resident import residents, source
from afdserve.attention.resident.cache import expert_bytes
from afdserve.attention.resident.residents import slots_for, work_bytes
from afdserve.backends.cpu import CpuBackend
from afdserve.config import parse_config, parse_room
from afdserve.errors import AfdError, ConfigError, ProtocolError
from afdserve.experts import timing
from afdserve.experts.host_copy import HostCopy
from afdserve.experts.manifest import StoredTensor
from afdserve.monitor.status_table import print_status
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

SIZE = expert_bytes(toy.weights(0))
STEPS = [1, 2, 45, 3, 1, 20, 1]
PICKS = sum(STEPS) * toy.LAYERS * toy.TOP_K


def resident(d, room, rank=0, **settings):
    exchange = d.attention(rank, resident_experts=room, lanes=2, **settings)
    exchange.keep_experts()
    return exchange


def run_steps(exchange):
    for seed, tokens in enumerate(STEPS):
        for layer in range(toy.LAYERS):
            assert_answers(exchange, tokens, 10 * seed + layer, layer, lane=seed % 2)
    counters = exchange.heartbeat().counters
    return counters.resident_picks, counters.fetched_picks, counters.sent_picks


@pytest.mark.parametrize("connector", ["local", "network"])
@pytest.mark.parametrize("room", [f"{SIZE / 1024}K", "30%"], ids=["one_slot", "some"])
def test_each_pick_is_computed_and_counted_once(room, connector):
    with Deployment(connector=connector, connector_extra_config={"lane_tokens": 32}) as d:
        ffn = d.sharing_ffn()
        counts = run_steps(resident(d, room))
        assert sum(counts) == PICKS and counts[0] + counts[1] > 0 and counts[2] > 0
        assert sum(ffn.report()[0]["expert_load"].values()) == counts[2]
        names = "resident_picks", "fetched_picks", "sent_picks"
        eventually(lambda: tuple(map(d.status().of("attention")[0].get, names)) == counts)


@pytest.mark.parametrize("room", ["0", "20%", "60%"])
def test_ranks_with_a_slice_of_the_experts_each_add_up_to_the_answer_and_to_one_cache(room):
    with Deployment() as d:
        d.sharing_ffn()
        ranks = [d.attention(rank, resident_experts=room) for rank in range(2)]
        for rank, exchange in enumerate(ranks):
            exchange.own_slice(rank, 2)
            exchange.keep_experts()
        for seed, tokens in enumerate(STEPS):
            for layer in range(toy.LAYERS):
                batch = toy.batch(tokens, 10 * seed + layer)
                answer = sum(exchange.compute(layer, *batch) for exchange in ranks)
                torch.testing.assert_close(answer, toy.expected(layer, *batch))
        counted = [exchange.heartbeat().counters for exchange in ranks]
    assert sum(x.resident_picks + x.fetched_picks + x.sent_picks for x in counted) == PICKS
    assert (sum(x.resident_picks for x in counted) == PICKS) == (room == "60%")


@pytest.mark.parametrize("connector", ["local", "network", "collective"])
@pytest.mark.parametrize("room", [0, "auto"])
def test_by_default_a_cpu_rank_sends_every_pick(room, connector):
    with Deployment(connector=connector) as d:
        d.sharing_ffn()
        assert run_steps(resident(d, room)) == (0, 0, PICKS)


def test_with_all_resident_nothing_is_sent_and_no_ffn_rank_is_needed(capsys):
    with Deployment() as d:
        ffn = d.sharing_ffn()
        exchange = resident(d, "100%")
        assert_answers(exchange, 4)
        eventually(lambda: d.status().of("attention")[0]["resident_picks"])
        print_status(d.status())
        assert "100% resident, 0% fetched, 0% sent" in capsys.readouterr().out
        ffn.stop()
        assert run_steps(exchange) == (PICKS + 4 * toy.TOP_K, 0, 0)
        assert ffn.report()[0]["requests"] == 0


def test_memory_that_cannot_be_pinned_is_never_fetched_from(monkeypatch):
    def layers(copy, backend=None, real=HostCopy.layers):
        if isinstance(backend, CpuBackend):
            raise AfdError("no way")
        return real(copy)

    with Deployment() as d:
        d.sharing_ffn()
        monkeypatch.setattr(HostCopy, "layers", layers)
        counts = run_steps(resident(d, "30%"))
    assert counts[1] == 0 < min(counts[0], counts[2]) and sum(counts) == PICKS


def memory_of(rank):
    return os.fstat(rank.sharing.copy.region.fd).st_ino


@pytest.mark.parametrize("checkpoint", ["toy", "another"])
def test_a_replacement_takes_the_host_copy_over_if_it_has_the_same_experts(checkpoint):
    identity = msgspec.structs.replace(toy.IDENTITY, checkpoint=checkpoint)
    with Deployment() as d, ThreadPoolExecutor() as pool:
        first = d.sharing_ffn()
        exchanges = [resident(d, "10%", rank) for rank in range(2)]
        first.stop()
        eventually(lambda: not any(x.links[0].attached for x in exchanges))
        waiting = pool.submit(run_steps, exchanges[0])
        second = d.sharing_ffn(identity=identity, starting=lambda server: time.sleep(1))
        same = checkpoint == "toy"
        assert second.took_over == (memory_of(second) == memory_of(first)) == same
        if same:
            assert sum(waiting.result(60)) == PICKS
        exchanges[0].close()


def test_a_link_that_was_lost_since_connecting_is_waited_for():
    with Deployment() as d:
        d.sharing_ffn()
        exchange = d.attention(resident_experts="30%")
        exchange.links[0].channel.shutdown()
        eventually(lambda: exchange.links[0].welcome is None)
        assert exchange.keep_experts() > 6 * SIZE


def test_auto_keeps_none_of_what_a_given_room_is_refused(monkeypatch):
    with Deployment() as d:
        d.sharing_ffn()
        auto, given = d.attention(0), d.attention(1, resident_experts="20%")
        monkeypatch.setattr(CpuBackend, "graphs", True)
        assert auto.keep_experts(spare=1 << 30) == 0
        with pytest.raises(ConfigError, match="bfloat16 and float16"):
            given.keep_experts()


def test_warming_up_leaves_no_copy_pending_for_a_capture():
    with Deployment(connector_extra_config={"lane_tokens": 2000}) as d:
        d.sharing_ffn()
        exchange = resident(d, "60%")
        exchange.rings = False
        exchange.warm_up()
        (cache,) = exchange._residents.cache._caches
        assert cache.state.most_staged and cache._staged_layer is None


def test_a_rank_with_no_host_copy_is_named():
    with Deployment() as d:
        d.ffn()
        with pytest.raises(
            ConfigError, match=r"FFN rank 0 at .* lends no experts.* drop --resident"
        ):
            resident(d, "20%")


def test_several_shards_are_refused_even_if_only_the_ffn_ranks_say_so():
    with Deployment() as d:
        for rank in range(2):
            d.ffn(rank, num_ffn_ranks=2)
        with pytest.raises(ConfigError, match="more than one shard"):
            resident(d, "20%")


def test_a_manifest_that_points_outside_its_memory_is_refused():
    copy = HostCopy.taking([toy.weights(0)])
    copy.manifest.layers[0].tensors["down"] = StoredTensor(0, "float32", (1 << 20,))
    with pytest.raises(ProtocolError, match="down does not lie within"):
        copy.layers()


def test_taking_keeps_every_value_and_no_original():
    layer = toy.weights(1)
    layer.down_bias, layer.activation = torch.randn(toy.EXPERTS, toy.HIDDEN).bfloat16(), "gelu"
    given = [toy.weights(0), layer]
    _, stored = HostCopy.taking(given).layers()
    assert given == [] and stored.activation == "gelu"
    torch.testing.assert_close(stored.tensors(), layer.tensors(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("written", "share", "size"),
    [
        ("20%", 0.2, 0), (" 12.5 % ", 0.125, 0), (0, 0, 0), ("0%", 0, 0), ("12G", 0, 12 << 30),
        ("12g", 0, 12 * 10**9), ("1.5GiB", 0, 3 << 29), ("500 MB", 0, 5 * 10**8),
    ],
)  # fmt: skip
def test_room_is_read_as_people_write_it(written, share, size):
    assert parse_config({"resident_experts": written}).resident_experts == (share, size, False)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"resident_experts": 0.2}, "write a share such as 20%"),
        ({"resident_experts": 12}, "write a share such as 20%"),
        ({"resident_experts": "-1%"}, "write a share such as 20%"),
        ({"resident_experts": "120%"}, "at most 100%"),
        ({"resident_experts": "20%", "num_ffn_ranks": 2}, "need one shard"),
        ({"resident_experts": "20%", "connector": "collective"}, "cannot keep resident"),
    ],
)
def test_room_that_cannot_work_is_refused(settings, says):
    with pytest.raises(ConfigError, match=says):
        parse_config(settings)


def slots(room, spare_experts=None):
    layers = [toy.weights(layer) for layer in range(toy.LAYERS)]
    spare = None if spare_experts is None else spare_experts * SIZE + work_bytes(layers[0], 9)
    return slots_for(parse_room(room), layers, range(toy.EXPERTS), spare, 9)


def test_slots_follow_the_room_and_the_spare_memory():
    assert [slots("auto", spare) for spare in (-3, 0, 5, 99)] == [0, 0, 5, 21]
    assert [slots(room) for room in ("0.1%", "33%", "100%", "1T")] == [1, 7, 21, 21]
    with pytest.raises(ConfigError, match="more than the KV cache leaves"):
        slots("100%", 20)
    with pytest.raises(ConfigError, match="less than one expert"):
        slots("1K")


def test_rates_from_a_busy_start_are_mended_while_serving(monkeypatch):
    def sent_so_far():
        for seed, layer in itertools.product(range(20), range(toy.LAYERS)):
            assert_answers(exchange, 1, 10 * seed + layer, layer)
        return exchange.heartbeat().counters.sent_picks

    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(source, "time", clock)
    monkeypatch.setattr(residents, "_seconds_to_fetch", lambda *_: 1e-3)
    with Deployment() as d:
        d.sharing_ffn()
        with monkeypatch.context() as busy:
            busy.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
            exchange = resident(d, "30%")
        assert sent_so_far() == 0
        clock.monotonic = lambda: source.FIRST_RETIMING_S
        eventually(sent_so_far)
        (entry,) = d.status().of("attention")
        assert not entry["failovers"]
