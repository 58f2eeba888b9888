"""Machines that are not at hand, each as a stand-in for the one call that tells it apart."""

import mmap
import os
import platform
import subprocess
import sys

import pytest
import torch

from afdserve.attention import connections
from afdserve.backends import backend_of
from afdserve.backends.cpu import CpuBackend
from afdserve.backends.cuda import CudaBackend, driver
from afdserve.backends.memory import HostRegion, Region
from afdserve.config import ConnectorSettings, parse_config
from afdserve.errors import AfdError, ConfigError, Refused
from afdserve.exchange import transports
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.local.peer_writes import PeerWriteTest
from afdserve.exchange.transports.network import nixl_agent, rdma
from afdserve.exchange.transports.network.payload import payload_of
from afdserve.ffn import rank as ffn_rank
from afdserve.logs import log
from tests import toy
from tests.toy import CPU, Deployment, assert_answers, eventually


class CardMemory(Region):
    def __init__(self, size, descriptor=None, flags=mmap.MAP_SHARED):
        self.size, self.fd = size, HostRegion(size, descriptor).fd
        self.data = torch.frombuffer(mmap.mmap(self.fd, size, flags), dtype=torch.uint8)

    def close(self):
        self.close_descriptor()


class Card(CpuBackend):
    """A GPU. With `peers` "lost" it reads another's memory, and its writes reach only itself."""

    name, uuid = "gpu", ""
    is_exclusive, orders_rdma_writes = False, True

    def __init__(self, uuid, peers="reached", **traits):
        super().__init__(CPU)
        vars(self).update(uuid=uuid, peers=peers, **traits)

    def allocate(self, size):
        return CardMemory(size)

    def open_device_region(self, size, descriptor):
        if self.peers == "denied":
            raise AfdError("cuMemSetAccess failed with CUDA_ERROR_INVALID_DEVICE")
        return CardMemory(
            size, descriptor, mmap.MAP_PRIVATE if self.peers == "lost" else mmap.MAP_SHARED
        )


class Cards(Deployment):
    def on(self, card, start, *args, **settings):
        with pytest.MonkeyPatch.context() as patch:
            for module in (connections, ffn_rank):
                patch.setattr(module, "backend_of", lambda device: card)
            return start(*args, **settings)


@pytest.mark.parametrize(
    ("peers", "memory", "said"),
    [
        ("reached", "CUDA IPC", ""),
        ("lost", "shared memory", "writes to this one are lost"),
        ("denied", "shared memory", "no peer access"),
    ],
)
def test_lanes_leave_a_gpu_that_a_peer_cannot_write_and_stay_local(
    peers, memory, said, monkeypatch
):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda *args: warnings.append(str(args)))
    with Cards(num_ffn_ranks=2) as d:
        d.on(Card("b"), d.ffn, 0)
        d.on(Card("c", peers), d.ffn, 1)
        exchange = d.on(Card("a"), d.attention)
        assert {(x.transport, x.attached.backend) for x in exchange.links} == {("local", memory)}
        assert_answers(exchange, 9)
        assert [said in line for line in warnings] == [True] * bool(said)


def test_without_that_test_lost_writes_would_be_wrong_answers(monkeypatch):
    monkeypatch.setattr(PeerWriteTest, "problem", lambda *_: None)
    with Cards() as d, pytest.raises(AssertionError, match="not close"):
        d.on(Card("b", "lost"), d.ffn)
        assert_answers(d.on(Card("a"), d.attention), 9)


@pytest.mark.parametrize(
    ("connector", "said"), [("local", "writes to this one are lost"), ("auto", "exclusive-process")]
)
def test_a_later_rank_whose_writes_are_lost_gets_no_lane_on_the_gpu(connector, said):
    with Cards(connector=connector, ffn_replicas=2) as d:
        d.on(Card("a"), d.ffn, 0)
        exchange = d.on(Card("a", is_exclusive=True), d.attention)
        exchange.backend.graphs = True  # So that `network` would need the relay.
        late = d.on(Card("b", "lost"), d.ffn, 1)
        eventually(lambda: said in exchange.links[1].problem)
        assert late.report()[0]["lanes"] == 0
        assert_answers(exchange, 9)


@pytest.mark.gpu
def test_a_real_gpu_passes_the_test_of_peer_writes():
    with Deployment(connector="local") as d:
        d.ffn_process(0, "cuda:0")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CudaBackend, "uuid", "as if it were another")
            exchange = d.attention(device=torch.device("cuda", 0))
        assert list(exchange.ends[0]._problems.values()) == [None, None]
        assert exchange.links[0].attached.backend == "CUDA IPC"
        assert_answers(exchange, 9)


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    """Adds an RDMA device to a sysfs and a /dev of the test's own."""
    monkeypatch.setattr(rdma, "CLASSES", tmp_path)
    monkeypatch.setattr(rdma, "NODES", tmp_path / "dev")
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)

    def add(number, state="4: ACTIVE", node=True):
        files = {
            f"infiniband/mlx5_{number}/ports/1/state": state,
            f"infiniband_verbs/uverbs{number}/ibdev": f"mlx5_{number}",
            f"dev/uverbs{number}" if node else "other": "",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return add


def test_an_rdma_device_counts_only_if_its_node_opens_and_a_port_is_active(adapter):
    adapter(0, node=False)
    adapter(1, "1: DOWN")
    assert not rdma.carries("192.0.2.1", None)
    adapter(2)
    unopened, down, working = rdma.devices().values()
    assert "uverbs0 does not open" in unopened and (down, working) == ("no port is active", None)
    assert rdma.carries("192.0.2.1", None) and rdma.carries("192.0.2.1", "eth0, mlx5_2:1")
    assert not rdma.carries("127.0.1.1", None) and not rdma.carries("192.0.2.1", "mlx5_1:1")
    assert not rdma.offered("192.0.2.1", ConnectorSettings(network_backend="tcp"))


@pytest.mark.parametrize(
    ("ffn_backend", "way"), [("auto", "NIXL over RDMA"), ("tcp", "TCP")], ids=["both", "one"]
)
def test_auto_takes_nixl_only_where_both_sides_have_rdma(ffn_backend, way, monkeypatch):
    monkeypatch.setattr(rdma, "offered", lambda _, settings: settings.network_backend != "tcp")
    with Deployment(connector="network") as d:
        d.ffn(connector_extra_config={"network_backend": ffn_backend})
        exchange = d.attention()
        assert exchange.links[0].attached.backend == way
        assert_answers(exchange, 300)


@pytest.mark.parametrize(
    ("ordering", "mode", "by_rdma", "fp8", "on_device"),
    [
        (100, 0, True, False, True),
        (0, 0, True, False, False),
        (200, 3, True, False, False),
        (100, 0, False, False, False),
        (0, 0, False, True, True),
        (100, 3, False, True, False),
    ],
)
def test_relayed_lanes_are_on_a_gpu_only_if_it_orders_writes_and_can_be_shared(
    ordering, mode, by_rdma, fp8, on_device, monkeypatch
):
    calls, names = driver.driver, driver.driver.CUdevice_attribute
    values = {
        names.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: ordering,
        names.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: mode,
    }
    done = calls.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(calls, "cuInit", lambda flags: (done,))
    monkeypatch.setattr(calls, "cuDeviceGetAttribute", lambda name, device: (done, values[name]))
    gpu = CudaBackend(torch.device("cuda", 0))
    config = parse_config({"connector_extra_config": {"network_fp8": fp8}})
    end = transports.NETWORK.attention_end(config, toy.IDENTITY, gpu)
    end._by_rdma[0] = by_rdma
    assert end.lane_home(None) is (gpu if on_device else backend_of(CPU))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("by_rdma", "orders"), [(True, True), (True, False), (False, True)])
def test_a_lane_that_is_already_on_a_gpu_is_reached_there_only_by_ordered_rdma(
    by_rdma, orders, fp8
):
    card = Card("a", orders_rdma_writes=orders)
    lane = LaneMemory.allocate(toy.IDENTITY, 4, 1, card)
    payload = payload_of(lane, 0, card, rdma=by_rdma, fp8=fp8)
    touched = lane.payload if payload.memory is lane.payload.data else payload._region
    assert isinstance(touched, CardMemory) == (by_rdma and orders)


def test_off_x86_only_collective_is_offered(monkeypatch):
    with Deployment() as d:
        with monkeypatch.context() as patch:
            patch.setattr(platform, "machine", lambda: "aarch64")
            d.ffn()
            exchange = d.attention()
            assert exchange.links[0].transport == "collective"
            assert_answers(exchange, 3)
            for connector in ("local", "network"):
                with pytest.raises(ConfigError, match=f"aarch64 .* no {connector} connector"):
                    d.attention(connector=connector)
        with pytest.raises(Refused, match="needs an x86-64 host"):
            d.attention(1, connector="network")


def test_an_address_of_no_interface_is_refused():
    with pytest.raises(Refused, match=r"no interface has the address 192\.0\.2\.77"):
        nixl_agent.interface_of("192.0.2.77")


LISTENS = """
import sys, psutil
from afdserve.exchange.transports.network import nixl_agent, rdma
rdma.devices = lambda: {"mlx5_0": None} if sys.argv[2] == "rdma" else {}
agent = nixl_agent.Agent(None, sys.argv[1], passive=True)
print(*{x.laddr.ip for x in psutil.Process().net_connections() if x.status == "LISTEN"})
"""
WITH_A_BRIDGE = """
mount -t sysfs none /sys
ip link set lo up
ip link add br0 up type bridge
ip link add eth0 up master br0 type veth peer name eth1
ip link set eth1 up
ip address add 192.0.2.1/24 dev br0
ip address add 198.51.100.1/24 dev eth1
sleep 2
exec "$@"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "devices", "listens"),
    [
        ("127.0.1.1", "", "127.0.0.1"),
        ("127.0.0.1", "rdma", "127.0.0.1"),
        ("192.0.2.1", "", "192.0.2.1"),
    ],
)
def test_ucx_listens_on_the_links_interface_alone_even_a_bridge(address, devices, listens):
    """Needs root and iproute2."""
    alone = ["unshare", "--net", "--mount", "sh", "-ec", WITH_A_BRIDGE, "sh"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UCX_")}
    command = [*alone, sys.executable, "-c", LISTENS, address, devices]
    printed = subprocess.check_output(command, env=env, text=True, timeout=200)
    assert printed.splitlines()[-1] == listens
