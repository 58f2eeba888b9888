"""What the image must set for GPUs, which no test here can build or run."""

import re

from tests.deploy.test_manifests import ROOT

LINES = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
VARIABLES = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall("^ENV (.*)", LINES, re.M))))


def test_the_loader_finds_a_driver_that_is_mounted_as_on_gke():
    assert "/usr/local/nvidia/lib64" in VARIABLES["LD_LIBRARY_PATH"].split(":")


def test_compilers_of_kernels_find_the_toolkit():
    (toolkit,) = re.findall(r"^COPY --from=nvidia/cuda\S+ \S+ (\S+)", LINES, re.M)
    assert VARIABLES["CUDA_HOME"] == toolkit and f"{toolkit}/bin" in VARIABLES["PATH"].split(":")
