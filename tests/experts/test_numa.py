"""On a stand-in topology, in which some of this host's cores are said to be another node."""

import ctypes
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afdserve.experts import numa
from afdserve.experts.cpu import CpuExperts, matmul
from afdserve.experts.host_copy import Arena, HostCopy
from tests import toy
from tests.experts.packed_cases import seeded_layer

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.fixture
def library():
    yield matmul._load()
    matmul.kernel.__wrapped__()  # Gives the library this host's own nodes again.


@pytest.fixture
def two_nodes(library, monkeypatch, tmp_path):
    if len(CORES) < 2:
        pytest.skip("needs two cores")
    topology = {"node0": CORES[:1], "node1": [], "node2": CORES[1:], "node3": [CORES[-1] + 1]}
    for node, cores in topology.items():
        for name in ["cpulist", *(f"cpu{core}" for core in cores)]:
            (tmp_path / node / name).mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(numa, "NODES", tmp_path)
        numa.nodes.cache_clear()
        yield
    numa.nodes.cache_clear()


def test_only_nodes_with_cores_of_this_process_count(two_nodes, library):
    assert numa.nodes() == ({CORES[0]}, set(CORES[1:]))
    matmul.kernel.__wrapped__()
    for node, cores in enumerate(numa.nodes()):
        os.sched_setaffinity(0, cores)
        found = library.own_node()
        os.sched_setaffinity(0, CORES)
        assert found == node


def written(arena):
    """For each page in use, whether it has memory."""
    fd, pages = arena.region.fd, range(0, arena.used, mmap.PAGESIZE)
    return np.array([os.lseek(fd, at, os.SEEK_HOLE) != at for at in pages])


def test_each_share_is_first_touched_from_its_node(two_nodes, monkeypatch):
    arena, seen, bind = Arena(1 << 20), [], os.sched_setaffinity

    def watched(pid, cores):
        seen.append((os.sched_getaffinity(0), written(arena).astype(int).tolist()))
        bind(pid, cores)

    monkeypatch.setattr(os, "sched_setaffinity", watched)
    assert not arena.allocate((2, 4, mmap.PAGESIZE), torch.uint8).any()
    first, second = numa.nodes()
    assert seen == [(set(CORES), [0] * 8), (first, [1, 1, 0, 0] * 2), (second, [1] * 8)]
    assert os.sched_getaffinity(0) == set(CORES)


def test_threads_take_their_own_nodes_blocks_first_and_each_block_once(library):
    @given(st.integers(1, 4), st.integers(0, 5), st.integers(1, 12), st.randoms())
    def check(nodes, groups, blocks, draw):
        library.set_nodes(b"", *map(ctypes.c_int64, (0, nodes)))
        claims, taken = torch.zeros(numa.MOST_NODES, 8, dtype=torch.int64), []
        runs = [(ctypes.c_int64 * 7)(draw.randrange(nodes)) for _ in range(3)]
        sizes = [ctypes.c_int64(size) for size in (groups, blocks, len(runs))]
        starts = [node * blocks // nodes for node in range(nodes + 1)]
        while runs:
            run = draw.choice(runs)
            if not library.next_run(ctypes.c_void_p(claims.data_ptr()), run, *sizes):
                runs.remove(run)
                continue
            home, *_, group, first, count = run
            taken += [(group, block) for block in range(first, first + count)]
            own = range(starts[home], starts[home + 1])
            assert {first, first + count - 1} <= set(own) or claims[home, 0] >= groups * len(own)
        assert sorted(taken) == [(g, block) for g in range(groups) for block in range(blocks)]

    check()


def test_two_nodes_give_the_same_answer(request):
    layers, batch = [toy.weights(0), seeded_layer("int4", 7, toy.HIDDEN, 80)], toy.batch(9)
    wanted = [CpuExperts(layer)(*batch) for layer in layers]
    request.getfixturevalue("two_nodes")
    matmul.kernel.__wrapped__()
    got = [CpuExperts(layer)(*batch) for layer in HostCopy.taking(layers).layers()]
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no THP")
@pytest.mark.parametrize(("nodes", "flag"), [(1, "hg"), (2, "nh")])
def test_huge_pages_are_asked_for_on_one_node_only(monkeypatch, nodes, flag):
    monkeypatch.setattr(numa, "nodes", lambda: (frozenset(CORES),) * nodes)
    copy = HostCopy.taking([toy.weights(0)])
    mapping = rf"(?ms)^{copy.region.data.data_ptr():x}-.*?^VmFlags:([^\n]*)"
    assert flag in re.search(mapping, Path("/proc/self/smaps").read_text())[1].split()
