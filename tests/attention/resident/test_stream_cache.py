import os
import subprocess
import sys

import pytest

LONG = [pytest.param(name, marks=pytest.mark.slow) for name in ("at_length", "packed")]


@pytest.mark.parametrize("cases", ["briefly", *LONG])
def test_the_interpreted_kernels_decide_and_compute_as_the_reference(cases):
    result = subprocess.run(
        [sys.executable, "-m", "tests.attention.resident.interpreted_cache", cases],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "kernels agree" in result.stdout, result.stderr
