"""Replicas that are full, and replicas behind one name."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from afdserve.attention import link, links
from afdserve.errors import Refused
from afdserve.exchange.transports.connection import NoRoom
from afdserve.ffn.attachments import Attachments
from tests.toy import Deployment, assert_answers, eventually

NAME = "experts.test"
ONE_LANE = {"connector_extra_config": {"max_lanes": 1}}


def test_a_full_replica_is_no_error_while_another_may_take_the_shard():
    with ThreadPoolExecutor() as pool, Deployment(ffn_replicas=2) as d:
        d.ffn(0, **ONE_LANE)
        exchange = d.attention(lanes=2, connect=False)
        connecting = pool.submit(exchange.connect)
        eventually(lambda: exchange.links[0].refused)
        d.ffn(1)
        connecting.result(30)
        assert_answers(exchange, 3)


def test_it_is_an_error_once_every_replica_is_full():
    with Deployment(ffn_replicas=2) as d, pytest.raises(Refused, match="Raise max_lanes"):
        d.ffn(0, **ONE_LANE), d.ffn(1, **ONE_LANE)
        d.attention(lanes=2)


def test_a_refusal_that_a_rest_will_end_is_retried_at_start_up(monkeypatch):
    refusals, open_lanes = [NoRoom("lanes are resting", passing=True)] * 2, Attachments.open

    def refuse_at_first(*arguments):
        if refusals:
            raise refusals.pop()
        return open_lanes(*arguments)

    monkeypatch.setattr(Attachments, "open", refuse_at_first)
    monkeypatch.setattr(link, "REDIAL_AFTER_REFUSAL_S", 0.1)
    with Deployment() as d:
        d.ffn()
        assert_answers(d.attention(), 3)


@pytest.fixture
def addresses(monkeypatch):
    """What NAME resolves to, as the last numbers of loopback addresses."""
    numbers, look_up = [], socket.getaddrinfo

    def stand_in(host, *arguments, **options):
        if host == NAME and not numbers:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        hosts = [f"127.0.0.{number}" for number in numbers] if host == NAME else [host]
        return [found for one in hosts for found in look_up(one, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", stand_in)
    monkeypatch.setattr(links, "LOOK_UP_S", 0.05)
    return numbers


def serving(exchange):
    return sorted(int(x.peer.split(".")[-1]) for x in exchange.links if x.attached and x.peer)


@pytest.mark.parametrize("connector", ["local", "network"])
def test_replicas_behind_a_name_are_found_and_replaced_while_serving(addresses, connector):
    spare = {"connector_extra_config": {"spare_replicas": 1}}
    with Deployment(host=NAME, connector=connector, **spare) as d:

        def start(number):
            ranks[number] = d.ffn(host=f"127.0.0.{number}")
            addresses.append(number)

        ranks = {}
        start(2)
        exchange = d.attention()
        for number in range(3, 6):
            start(number)
            eventually(lambda number=number: serving(exchange) == [number - 1, number])
            assert len(d.status().of("ffn")) == 2
            addresses.remove(number - 1)
            ranks[number - 1].stop()
            eventually(lambda number=number: serving(exchange) == [number])
            assert_answers(exchange, 4, number)
        assert len(exchange.links) == exchange.lanes[0].memory.slots == 2

        addresses.clear()
        threading.Event().wait(3 * links.LOOK_UP_S)
        assert serving(exchange) == [5], "a resolver that fails takes no replica away"


def test_one_name_may_lead_to_every_shard(addresses):
    addresses += [2, 3, 4]
    with Deployment() as d:
        port = d.config.port
        for number in addresses:
            pod = {"host": f"127.0.0.{number}", "port": port - number % 2}
            d.ffn(number % 2, num_ffn_ranks=2, **pod)
        exchange = d.attention(ffn_endpoints=f"{NAME}:{port}")
        assert_answers(exchange, 9)
        eventually(lambda: serving(exchange) == [2, 3, 4])


def test_the_slot_of_a_frozen_rank_of_this_host_goes_to_no_other(addresses):
    settings = {"spare_replicas": 0, "peer_timeout_s": 1}
    with Deployment(host="127.0.0.2", connector_extra_config=settings) as d:
        addresses.append(2)
        frozen, exchange = d.ffn_process(), d.attention(host=NAME)
        # From here on the link is aimed at the address, and no longer dials the name.
        addresses.append(3)
        d.ffn(host="127.0.0.3")
        eventually(lambda: exchange.links[0].target.host == "127.0.0.2")
        frozen.process.send_signal(signal.SIGSTOP)
        addresses.remove(2), addresses.append(4)
        eventually(lambda: not exchange.links[0].wanted)
        assert serving(exchange) == []
        frozen.process.kill()
        eventually(lambda: serving(exchange) == [3])
        assert_answers(exchange, 3)
