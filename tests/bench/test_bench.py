"""`afd bench` on the CPU with a tiny model, and the profiles that it has written on a GPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from afdserve import cli
from afdserve.bench import experts
from afdserve.bench.defaults import CPU_MODEL, DEFAULTS
from afdserve.bench.senders import _rate, served_seconds
from afdserve.cli import bench as command
from afdserve.plan.profile import read_profile
from benchmarks import race_chart
from benchmarks.chart import chart

ROOT = Path(__file__).parents[2]
PROFILES = sorted((ROOT / "benchmarks/profiles").rglob("*.json"))
TINY = CPU_MODEL | {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}


@pytest.fixture
def bench(tmp_path, capfd, monkeypatch):
    """Runs `afd bench KIND MODEL FLAGS`, and returns its status, output and errors."""
    monkeypatch.setenv("AFD_FORCE_CPU", "1")
    monkeypatch.setitem(DEFAULTS, "cpu", DEFAULTS["cpu"]._replace(read_floats=1 << 16))
    (tmp_path / "config.json").write_text(json.dumps(TINY))

    def run(line):
        kind, *flags = line.split()
        return cli.main(["bench", kind, str(tmp_path), *flags]), *capfd.readouterr()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Beside other tests, a team would spend its time spinning.
    yield run
    torch.set_num_threads(threads)


def test_experts_writes_a_profile_that_reads_back(bench, tmp_path):
    status, out, err = bench("experts --tokens 1,9 --routing skewed --json")
    (tmp_path / "profile.json").write_text(out)
    profile = read_profile(tmp_path / "profile.json")
    assert (status, profile.version, profile.kind) == (0, 1, "experts")
    assert [row["tokens"] for row in profile.rows] == [1, 9]
    assert profile.rows[0]["experts_touched"] == TINY["num_experts_per_tok"]
    assert all(0 < row["error"] < 0.01 and row["floor_us"] > 0 for row in profile.rows)
    assert profile.as_table() in err


def test_experts_measures_a_shard_even_if_no_token_picks_it(bench):
    status, out, _ = bench("experts --tokens 1,200 --routing uniform --shards 32 --json")
    one, many = json.loads(out)["rows"]
    assert status == 0 and many["shards"] == 32 and 0 < many["error"] < 0.01
    assert one["experts_touched"] < many["experts_touched"] == 1
    status, _, err = bench("experts --shards 33")
    assert status != 0 and "Lower --shards" in err


def test_a_wrong_kernel_gets_no_figure(bench, monkeypatch):
    def wrong(self, layer, tokens):
        return lambda: torch.zeros_like(tokens[0])

    monkeypatch.setattr(experts.KernelComparison, "ours", wrong)
    status, out, err = bench("experts --tokens 2")
    assert status != 0 and not out and "is off by 1 of its norm" in err


def test_ffn_drives_a_real_rank(bench):
    status, out, _ = bench("ffn --senders 3 --tokens 2 --lanes 2 --steps 3 --json")
    (row,) = json.loads(out)["rows"]
    assert status == 0 and 1 <= row["senders_a_batch"] <= 3 and row["served_us"] > 0
    assert "lanes_in" not in row


def test_ffn_measures_a_shard_beside_a_flood(bench):
    sizes = "--senders 1 --tokens 2 --lanes 1 --steps 3"
    status, out, _ = bench(f"ffn {sizes} --shards 4 --flood 600 --host-lanes")
    row = dict(zip(*map(str.split, out.splitlines()[2:4]), strict=True))
    assert status == 0 and (row["shards"], row["piece_tokens"]) == ("4", "256")
    assert row["lanes_in"] == "host"
    assert float(row["over_alone"]) > 0 and float(row["flood_rate_kept"]) > 0


def test_a_floods_rate_counts_the_requests_that_cross_its_ends_in_part():
    flood = SimpleNamespace(answers=[(0, 0, 0, 4), (0, 1, 4, 8), (0, 0, 8, 10)])
    assert _rate(flood, 2, 9) == 2 / 7


def test_a_batch_is_timed_from_its_last_request_or_the_batch_before():
    # (lane, layer, dispatched, answered): the second batch was complete while the first still ran.
    answers = [(0, 0, 1, 10), (0, 0, 6, 10), (1, 0, 7, 15), (1, 0, 8, 15), (0, 1, 20, 29)]
    assert served_seconds(answers) == 5  # The median of 4, 5 and 9.


def test_flags_for_vllm_need_no_model_before_them(monkeypatch):
    seen = []
    monkeypatch.setattr(command, "run", lambda args, flags: seen.append((args.model, flags)) or 0)
    assert cli.main(["bench", "attention", "--dtype", "float16", "--steps", "3"]) == 0
    assert seen == [("", ["--dtype", "float16"])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "columns"),
    [("attention", {"exchange_ms", "dbo_delayed_ms", "plain_ms"}), ("serve", {"split_ms"})],
)
def test_the_engine_benchmarks_run(bench, kind, columns):
    status, out, err = bench(f"{kind} --points 4x24 --steps 4 --json --dtype float32")
    assert status == 0, err
    (row,) = json.loads(out)["rows"]
    assert all(row[column] > 0 for column in columns)


@pytest.mark.slow
def test_serve_times_a_prompt_longer_than_any_point(bench):
    status, out, err = bench("serve --points 1x8 --steps 2 --prompt 400 --json --dtype float32")
    assert status == 0, err
    summary = json.loads(out)["summary"]
    assert summary["split_first_token_ms"] > 0 < summary["plain_first_token_ms"]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("experts --tokens 0", "'0' is not a number from 1 to 8192"),
        ("experts --dtype int4", "'int4' is not one of bf16, fp16, fp8"),
        ("experts --dtype fp8", "FP8 experts need a GPU"),
        ("experts --tune-vllm", "needs a GPU"),
        ("experts --max-model-len 9", "unrecognized arguments"),
        ("ffn --senders 32 --tokens 4096", "Lower --senders or --tokens"),
        ("ffn --shards 33", "Lower --shards"),
        ("attention --points 128", "is not BATCHxCONTEXT"),
        ("cache", "invalid choice"),
    ],
)
def test_mistakes(bench, line, says):
    status, out, err = bench(line)
    assert status == 2 and not out and says in err


@pytest.mark.parametrize("path", PROFILES, ids=lambda path: path.name)
def test_stored_profiles_open_whole(path):
    assert json.loads(read_profile(path).as_json()) == json.loads(path.read_text())


def test_the_manuals_chart_shows_the_stored_profile():
    drawn = chart(read_profile(ROOT / "benchmarks/profiles/h200/experts.json"))
    assert drawn == (ROOT / "docs/experts.svg").read_text()


def test_the_readmes_chart_shows_the_manuals_figures():
    race = json.loads((ROOT / "benchmarks/race.json").read_text())
    assert race_chart.chart(race) == (ROOT / "docs/race.svg").read_text()
    rows = (ROOT / "docs/performance.md").read_text().replace("*", "").splitlines()
    for engines in race["runs"].values():
        for times in engines.values():
            assert any(all(f"| {ms} |" in row for ms in times) for row in rows), times
