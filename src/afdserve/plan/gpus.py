"""The cards that the planner knows. docs/planning.md gives the sources of their data sheets."""

import re
from typing import Any

from afdserve.config import GIB
from afdserve.plan.costs import Gpu

READ_SHARE, FLOPS_SHARE = 0.92, 0.8
"""Of a data sheet's rates: the mean of what an H100 and an H200 were measured at."""
PCIE_4 = 32e9


def _sheet(gib: float, gb_s: float, tflops: float, nvlink_gb_s: float, **more: Any) -> Gpu:
    rates = READ_SHARE * gb_s * 1e9, FLOPS_SHARE * tflops * 1e12, nvlink_gb_s * 1e9
    return Gpu(gib * GIB, *rates, **more)


def key_of(name: str) -> str:
    """`RTX 4090`, `H100 SXM` or `A100-80` as `GPUS` spells it."""
    return re.sub(r"-80(gb)?$|sxm|[\s_-]", "", name.lower())


_H100 = Gpu(79.6 * GIB, 3.21e12, 798e12, 450e9, has_own_kernels=True, name="H100")
_CARDS = (
    _sheet(80, 2039, 312, 300, pcie_rate=PCIE_4, fp8_gain=1, network_gbps=200, name="A100"),
    _H100,
    _H100._replace(nvlink_rate=200e9, name="H800"),
    _H100._replace(memory=140.4 * GIB, read_rate=4.3e12, flops=790e12, name="H200"),
    _sheet(96, 4000, 148, 450, name="H20"),
    _sheet(45, 864, 362, 0, pcie_rate=PCIE_4, name="L40S"),
    _sheet(180, 7700, 2250, 900, pcie_rate=128e9, fp4_gain=4, network_gbps=800, name="B200"),
    _sheet(
        185, 8000, 2500, 900, fp4_gain=4, network_gbps=800, per_host=4, per_rack=72, name="GB200"
    ),
    _sheet(95.6, 1792, 468, 0, fp4_gain=4, name="RTX PRO 6000"),
    _sheet(24, 1008, 165, 0, pcie_rate=PCIE_4, name="RTX 4090"),
    _sheet(32, 1792, 210, 0, fp4_gain=8, name="RTX 5090"),
)
GPUS = {key_of(card.name): card for card in _CARDS}


def named_in(device_name: str) -> Gpu | None:
    """The card that a driver's name, such as `NVIDIA H100 80GB HBM3`, speaks of."""
    return next((x for x in _CARDS if re.search(rf"\b{x.name}\b", device_name)), None)
