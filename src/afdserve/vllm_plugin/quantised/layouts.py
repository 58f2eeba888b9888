"""Each checkpoint layout's tensors, read as codes, scales and zero points.

Every layout fills a word or a byte from its lowest bits.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from afdserve.exchange.control.fingerprint import FileTensor
from afdserve.experts.manifest import Kind
from afdserve.experts.quantised import Quantised
from afdserve.logs import log
from afdserve.vllm_plugin.quantised.matrices import FLOATS, Matrices, expect, faulty, read
from afdserve.vllm_plugin.quantised.scheme import MXFP4_GROUP, NVFP4_GROUP, Scheme

Block = tuple[int, int]
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in its word each of eight consecutive outputs lies."""
USUAL_BLOCK = (128, 128)
"""ModelOpt's FP8 blocks, which its config does not state."""


def _ceil(size: int, unit: int) -> int:
    return -(-size // unit)


def _unpacked(words: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Each row, to one code in each byte."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return octets
    pairs = octets.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def _block(
    scales: FileTensor, counts: Sequence[int], sizes: Sequence[int], scheme: Scheme
) -> Block:
    """The block of which `counts` cover a matrix. The last may be short, so dividing is wrong."""
    rows, columns = sizes
    for block in [*scheme.blocks, (rows, columns), (1, columns), (rows, 1), USUAL_BLOCK]:
        if (_ceil(rows, block[0]), _ceil(columns, block[1])) == tuple(counts):
            return block
    raise faulty(scales, f"has the shape {scales.shape}, which does not fit {rows} by {columns}")


def _dimensions(tensor: FileTensor, *allowed: int) -> list[int]:
    if len(tensor.shape) not in allowed or not all(tensor.shape):
        raise faulty(tensor, f"has the shape {tensor.shape}, which is not that of a matrix")
    return tensor.shape


def _bits(tensor: FileTensor, words: int, codes: int) -> int:
    for bits in (4, 8):
        if _ceil(codes * bits, 32) == words:
            return bits
    raise faulty(tensor, f"has {words} words for {codes} codes, which is neither 4 nor 8 bits each")


def _column_groups(order: FileTensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    if groups.min() < 0 or groups.max() >= count:
        raise faulty(order, f"names a group that is not among the {count}")
    return groups.long()


def _middle(scales: torch.Tensor, bits: int) -> torch.Tensor | None:
    """The zero points of symmetric integers, which 4 bits need not state."""
    return None if bits == 4 else torch.full_like(scales, 128, dtype=torch.uint8)


@functools.cache
def _warn_of_borrowing() -> None:
    log.warning(
        "This GPTQ checkpoint has zero points of 0, which its writers store in different ways. "
        "Their neighbours may be read one step off. The format gptq_v2 has no such doubt."
    )


class Scaled(Matrices):
    """FP8, or a dense layer's 8-bit integers, with a scale for the matrix, a row or a block."""

    bits = 8

    def __init__(self, weight: FileTensor, scales: FileTensor, scheme: Scheme) -> None:
        self.main, self._scales, self.shape = weight, scales, tuple(_dimensions(weight, 2, 3))
        expect(scales, (*FLOATS, "F8_E8M0"))
        stacked = len(self.shape) == 3 and scales.shape[:1] == weight.shape[:1]
        counts = scales.shape[stacked:]
        if len(counts) == 4:  # ModelOpt's [row blocks, 1, column blocks, 1]
            counts = counts[::2]
        self._counts = [*counts, 1, 1][: max(len(counts), 2)]
        self._block = _block(scales, self._counts, self.shape[-2:], scheme)

    def quantised(self, index: int) -> Quantised:
        codes = self._read(self.main, index).view(torch.uint8)
        scales = self._read(self._scales, index).float().view(self._counts)
        if self.main.dtype == "I8":
            return Quantised("int4", codes ^ 128, scales, self._block, _middle(scales, 8))
        return Quantised("fp8", codes, scales, self._block)


class Awq(Matrices):
    """`qweight` is [inputs, outputs / 8], and `qzeros` [groups, outputs / 8]."""

    def __init__(
        self, codes: FileTensor, part: Callable[[str], FileTensor], scheme: Scheme
    ) -> None:
        self.main, self._scales, self._zeros = codes, part("scales"), part("qzeros")
        (columns, words), groups = _dimensions(codes, 2), _dimensions(self._scales, 2)[0]
        self.shape = 8 * words, columns
        expect(codes, ["I32"])
        expect(self._scales, FLOATS, [groups, 8 * words])
        expect(self._zeros, ["I32"], [groups, words])
        self._block = _block(self._scales, (8 * words, groups), self.shape, scheme)

    def quantised(self, index: int) -> Quantised:
        codes, zeros = (
            _unpacked(read(x).T).unflatten(1, (-1, 8)).mT[:, AWQ_PLACES].flatten(0, 1)
            for x in (self.main, self._zeros)
        )
        return Quantised("int4", codes, read(self._scales).T, self._block, zeros)


class Gptq(Matrices):
    """`qweight` is [inputs / 8, outputs], and `qzeros` [groups, outputs / 8]."""

    def __init__(
        self,
        codes: FileTensor,
        part: Callable[[str], FileTensor],
        order: FileTensor | None,
        scheme: Scheme,
    ) -> None:
        self.main, self._scales, self._zeros = codes, part("scales"), part("qzeros")
        self._order, self._scheme = order, scheme
        (words, rows), groups = _dimensions(codes, 2), _dimensions(self._scales, 2)[0]
        # `dynamic` may give a module other bits than the config's.
        self.bits = _bits(self._zeros, _dimensions(self._zeros, 2)[1], rows)
        columns = math.prod(order.shape) if order else words * 32 // self.bits
        self.shape = rows, columns
        expect(codes, ["I32"], [_ceil(columns * self.bits, 32), rows])
        expect(self._scales, FLOATS, [groups, rows])
        expect(self._zeros, ["I32"], [groups, self._zeros.shape[1]])
        self._block = _block(self._scales, (rows, groups), self.shape, scheme)

    def quantised(self, index: int) -> Quantised:
        columns, settings = self.shape[1], self._scheme.settings
        codes, scales = _unpacked(read(self.main).T, self.bits)[:, :columns], read(self._scales).T
        groups = None
        if self._order:
            groups = _column_groups(self._order, read(self._order).flatten(), scales.shape[1])
            in_order = groups.equal(torch.arange(columns) // self._block[1])
            groups = None if in_order and not settings.get("desc_act") else groups
        zeros = self._zero_points(scales)
        return Quantised("int4", codes, scales, self._block, zeros, column_groups=groups)

    def _zero_points(self, scales: torch.Tensor) -> torch.Tensor | None:
        settings = self._scheme.settings
        if all(x.get("sym", True) for x in (settings, *(settings.get("dynamic") or {}).values())):
            return _middle(scales, self.bits)  # Writers differ in what they then store.
        words = read(self._zeros)
        if self._scheme.gptq_format != "gptq_v2":
            # Each is stored less one. That was taken from whole words, so a 0 borrowed.
            if (_unpacked(words, self.bits) == 2**self.bits - 1).any():
                _warn_of_borrowing()
            words += 0x11111111 if self.bits == 4 else 0x01010101
        return _unpacked(words, self.bits).T[: len(scales)]


class PackedIntegers(Matrices):
    """compressed-tensors' [outputs, inputs / 8]. Its zero points are packed along the outputs.

    Codes and zero points are signed, and both are stored plus 8.
    """

    def __init__(
        self,
        codes: FileTensor,
        part: Callable[[str], FileTensor],
        zeros: FileTensor | None,
        order: FileTensor | None,
        scheme: Scheme,
    ) -> None:
        self.main, self._scales, self._zeros, self._order = codes, part("scale"), zeros, order
        *stack, rows, words = _dimensions(codes, 2, 3)
        columns = int(read(part("shape")).flatten()[-1])
        self.shape, self.bits = (*stack, rows, columns), _bits(codes, words, columns)
        expect(self._scales, FLOATS)
        self._counts = [*self._scales.shape[len(stack) :], 1, 1][:2]
        self._block = _block(self._scales, self._counts, (rows, columns), scheme)
        if zeros and zeros.dtype == "I8":  # One for the matrix, or from an early version.
            expect(zeros, ["I8"], self._scales.shape)
        elif zeros:
            expect(zeros, ["I32"], [*stack, _ceil(rows * self.bits, 32), self._counts[1]])
        if order:
            expect(order, ["I32", "I64"], [*stack, columns])

    def quantised(self, index: int) -> Quantised:
        (rows, columns), middle = self.shape[-2:], 2 ** (self.bits - 1)
        codes = _unpacked(self._read(self.main, index), self.bits)[:, :columns]
        scales = self._read(self._scales, index).view(self._counts)
        zeros = _middle(scales, self.bits)
        if self._zeros and self._zeros.dtype == "I8":
            zeros = (self._read(self._zeros, index).int() + middle).byte().view_as(scales)
        elif self._zeros:
            zeros = _unpacked(self._read(self._zeros, index).T, self.bits).T[:rows]
        groups = None
        if self._order and -1 not in (stored := self._read(self._order, index)):  # Never set.
            groups = _column_groups(self._order, stored, self._counts[1])
        return Quantised("int4", codes, scales, self._block, zeros, column_groups=groups)


class Fp4(Matrices):
    """Two E2M1 numbers in a byte. MXFP4 has E8M0 scales, and NVFP4 E4M3 ones and a `factor`."""

    def __init__(
        self,
        codes: FileTensor,
        scales: FileTensor,
        factor: FileTensor | None = None,
        power: int = 1,
    ) -> None:
        """ModelOpt multiplies by its factor, and compressed-tensors divides: `power` is -1."""
        self.main, self._scales, self._factor, self._power = codes, scales, factor, power
        self._kind: Kind = "nvfp4" if factor else "mxfp4"
        self._group = NVFP4_GROUP if factor else MXFP4_GROUP
        *outer, groups = _dimensions(scales, 2, 3)
        # The bytes of a row may have a dimension for their groups.
        self.shape = (*outer, 2 * math.prod(codes.shape[len(outer) :]))
        expect(scales, ["F8_E4M3"] if factor else ["U8", "F8_E8M0"])
        expect(codes, ["U8"])
        if codes.shape[: len(outer)] != outer or _ceil(self.shape[-1], self._group) != groups:
            raise faulty(scales, f"has the shape {scales.shape}, which does not fit {codes.shape}")
        if factor and math.prod(factor.shape) not in (1, math.prod(outer[:-1])):
            raise faulty(factor, f"has the shape {factor.shape}, not one value for a matrix")

    def quantised(self, index: int) -> Quantised:
        codes = _unpacked(self._read(self.main, index).flatten(1))
        scales = self._read(self._scales, index).view(torch.uint8)
        factor = float(self._read(self._factor, index) ** self._power) if self._factor else None
        return Quantised(self._kind, codes, scales, (1, self._group), factor=factor)
