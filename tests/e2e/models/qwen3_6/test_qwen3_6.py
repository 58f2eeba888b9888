def test_qwen3_6(scenario, run):
    report = run(scenario)
    assert report.outcome == "passed", "\n".join(report.problems)
