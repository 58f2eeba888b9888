import os
import subprocess
import sys


def test_the_gpu_kernels_merge_pad_and_fence_under_the_interpreter():
    result = subprocess.run(
        [sys.executable, "-m", "tests.exchange.interpreted_kernels"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "kernels agree" in result.stdout, result.stderr
