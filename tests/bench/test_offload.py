"""`afd bench offload`: its arithmetic, and its own side of the race on the CPU."""

import json

import pytest

from afdserve.bench.defaults import GPU_MODEL
from afdserve.bench.offload import GIB, floor_seconds, offloaded_bytes
from afdserve.plan.shape import shape_of
from tests.bench.test_bench import bench  # noqa: F401

SHAPE = shape_of(GPU_MODEL)
EXPERT = 3 * 2048 * 768 * 2


def test_the_floor_reads_each_missing_expert_once():
    assert floor_seconds(SHAPE, 1, 0.25, 1e11) == pytest.approx(48 * 2 * EXPERT / 1e11)
    assert floor_seconds(SHAPE, 4096, 0.5, 1e11) == pytest.approx(48 * 64 * EXPERT / 1e11)


@pytest.mark.parametrize(("room", "gib"), [(11.3, 42.75), (11.2, 43.875), (-1, 54), (60, 0)])
def test_vllm_offloads_the_fewest_whole_layers(room, gib):
    assert offloaded_bytes(SHAPE, room * GIB) == gib * GIB


@pytest.mark.parametrize(
    ("flags", "says"), [("--cap 20%", "is not a size"), ("--resident-experts 12", "write a share")]
)
def test_mistakes(bench, flags, says):  # noqa: F811
    status, out, err = bench(f"offload {flags}")
    assert status == 2 and not out and says in err


@pytest.mark.slow
def test_it_runs_with_attention_on_the_cpu(bench):  # noqa: F811
    sizes = "--batches 1,3 --prompts 40 --steps 4"
    status, out, err = bench(f"offload {sizes} --resident-experts 30% --json --dtype float32")
    assert status == 0, err
    profile = json.loads(out)
    assert [row["size"] for row in profile["rows"]] == [40, 1, 3]
    assert all(0 < row["floor_ms"] < row["split_ms"] for row in profile["rows"])
    assert 0 < profile["rows"][1]["resident_share"] < 1
    assert profile["summary"]["split_host_gib"] > 0.1
