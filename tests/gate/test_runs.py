"""Runs that pass: what they start, in which order, what they share and what they report."""

import json
import os


def test_a_suite_makes_its_checkpoint_and_baseline_once(gate):
    assert gate.run("qwen3_moe") == 0, gate.output
    started = gate.events("start")
    assert (started.count("checkpoint"), started.count("baseline")) == (1, 1)
    assert gate.events("stop") == ["baseline", *["attention", "ffn"] * 4]

    report = gate.report("qwen3_moe-afd-graph-dbo")
    assert list(report["launches"]) == ["ffn", "attention"]
    assert (report["version"], report["outcome"], report["topology"]) == (1, "passed", "2A1F")
    assert (report["transports"], report["device_count"]) == (["local"], 1)
    assert report["accuracy"] is None and report["overrides"] == {}
    assert report["parity"]["worst"] == 0 and report["parity"]["positions"] > 1000
    assert [rank.get("split_graph_steps") for rank in report["ranks"]] == [1, 1, None]
    assert {"afdserve", "vLLM", "torch"} <= report["versions"].keys()

    folder = gate.results / "qwen3_moe-afd-graph-dbo"
    assert {file.name for file in folder.iterdir()} == {
        "attention.log", "ffn.log", "attention-traces.json", "baseline-traces.json",
        "report.json", "report.md",
    }  # fmt: skip
    assert len(json.loads((folder / "attention-traces.json").read_text())) == 12
    summary = (folder / "report.md").read_text()
    assert "torch.compile" in summary and "GSM8K" not in summary
    assert report["resident_experts"] == "0"
    assert "| attention 1 | 1 | 1 | 1 | 1 |  |  |  | 0 | 0 | 4 |" in summary

    report = gate.report("qwen3_moe-afd-resident")
    assert (report["version"], report["outcome"], report["overrides"]) == (1, "passed", {})
    assert (report["resident_experts"], report["execution"]) == ("20%", "eager")
    picks = "resident_picks", "fetched_picks", "sent_picks"
    assert [[rank[name] for name in picks] for rank in report["ranks"][:2]] == [[2, 3, 4]] * 2
    summary = (gate.results / "qwen3_moe-afd-resident/report.md").read_text()
    assert f"| {' | '.join(picks)} |" in summary and "| Resident experts | 20% |" in summary
    assert "| attention 1 | 1 | 0 | 0 | 0 |  |  |  | 2 | 3 | 4 |" in summary


def test_concurrent_runs_share_one_baseline_and_nothing_else(gate):
    runs = [gate.start("granite_moe", name) for name in ("afd-eager",) * 2 + ("async-cam-eager",)]
    outputs = [run.communicate(timeout=60)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0, 0], outputs
    started = gate.events("start")
    assert (started.count("checkpoint"), started.count("baseline")) == (1, 1)
    assert gate.report("granite_moe-afd-eager-2")["outcome"] == "passed"
    roles = [name for name in gate.report("*async*")["launches"] if name in ("attention", "ffn")]
    assert roles == ["attention", "ffn"]


def test_a_full_run_reports_its_scores_and_overridden_gates(full_gate, model_dir):
    gate, env = full_gate, {"AFD_GSM8K_LIMIT": "all", "AFD_GSM8K_THRESHOLD": "0.1"}
    assert gate.run("granite_moe", "afd-eager", "--topology", "9A1F", **env) == 0, gate.output
    report = gate.report()
    assert report["accuracy"] == {
        "samples": 9, "strict_match": 2 / 7, "flexible_match": 3 / 7, "threshold": 0.1,
    }  # fmt: skip
    assert report["overrides"] == {
        "topology": "9A1F", "model": str(model_dir), "AFD_GSM8K_LIMIT": "all",
        "AFD_GSM8K_THRESHOLD": 0.1,
    }  # fmt: skip
    assert gate.events("request").count("attention") >= 2 * 9

    os.utime(model_dir / "model.safetensors", (0, 0))
    assert gate.run("granite_moe", "afd-eager") == 0, gate.output
    assert gate.events("start").count("baseline") == 2, "other weights need another baseline"
