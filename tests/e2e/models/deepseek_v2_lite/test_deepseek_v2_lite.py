def test_deepseek_v2_lite(scenario, run):
    report = run(scenario)
    assert report.outcome == "passed", "\n".join(report.problems)
