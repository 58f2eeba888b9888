def test_qwen3_moe(scenario, run):
    report = run(scenario)
    assert report.outcome == "passed", "\n".join(report.problems)
