import os
import platform
from pathlib import Path

import pytest
import torch

from afdserve.experts.cpu import matmul
from afdserve.experts.cpu.matmul import Format

STAND_IN = f"-include {Path(__file__).with_name('stand_in_intrinsics.h')}"
WIDE = f"-include {Path(__file__).with_name('stand_in_avx512.h')} {STAND_IN}"
X86 = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 flags")]
BUILDS = [
    pytest.param("", id="this_cpu"),
    pytest.param(STAND_IN, id="stand_in"),
    pytest.param(f"-mno-avx512f {WIDE}", id="stand_in_avx512", marks=X86),
    pytest.param("-mno-avx512f -mno-amx-bf16", id="avx2", marks=X86),
    pytest.param("-mno-avx -mno-amx-bf16", id="portable", marks=X86),
]


@pytest.fixture(scope="module")
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session", params=BUILDS)
def kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"{os.environ.get('CC', 'cc')} {request.param}")
        built = matmul.kernel.__wrapped__()
    assert Format.PANELS in built.formats or STAND_IN not in request.param
    return built
