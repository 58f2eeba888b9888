"""A quantised checkpoint's tensors, under the names and in the shapes of an unquantised one."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from afdserve.exchange.control.fingerprint import FileTensor, file_tensors
from afdserve.vllm_plugin.quantised.deferred import Deferred
from afdserve.vllm_plugin.quantised.layouts import Awq, Fp4, Gptq, PackedIntegers, Scaled
from afdserve.vllm_plugin.quantised.matrices import FLOATS, Matrices, Plain, faulty, read
from afdserve.vllm_plugin.quantised.scheme import Scheme, unsupported

UNUSED = re.compile(
    r"[._](input|output|activation|weight|prob|kv|[qkv])_(global_)?(scale|zero_point)$"
)
"""For quantising activations and the KV cache, or beside a weight that was left as it was."""
BESIDE_CODES = re.compile(r"\.(qzeros|scales|g_idx|weight_(scale\w*|shape|g_idx|zero_point))$")


class Checkpoint:
    def __init__(self, files: Iterable[Path], scheme: Scheme) -> None:
        self._scheme = scheme
        self._rest: dict[str, FileTensor] = {}
        for path in sorted(files):
            if path.suffix != ".safetensors":
                raise unsupported(f"{scheme.method} in {path.name}")
            self._rest |= {tensor.name: tensor for tensor in file_tensors(path)}
        self._names = list(self._rest)
        self._quantised = {
            name: found
            for name in self._names
            if name in self._rest and (found := self._gather(self._rest[name]))
        }

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self._names:
            if name in self._quantised:
                yield self._quantised[name]
            elif (tensor := self._rest.get(name)) and not self._is_unused(tensor):
                is_matrix = len(tensor.shape) in (2, 3) and tensor.dtype in FLOATS and tensor.size
                yield name, Deferred.of(Plain(tensor)) if is_matrix else read(tensor)

    def _is_unused(self, tensor: FileTensor) -> bool:
        stem, _, last = tensor.name.rpartition(".")
        if tensor.dtype == "F8_E4M3" and last == "weight":
            raise faulty(tensor, "is in FP8 and has no scale")
        if BESIDE_CODES.search(tensor.name) and f"{stem}.weight" not in self._rest:
            raise faulty(tensor, "has no weights beside it")
        # GPTQ's writers give every module a bias, of zeros if the model has none there.
        made_up = last == "bias" and f"{stem}.qweight" in self._quantised and not read(tensor).any()
        return made_up or bool(UNUSED.search(tensor.name))

    def _gather(self, codes: FileTensor) -> tuple[str, torch.Tensor] | None:
        """If these are a matrix's codes: its plain name and itself. It takes its other tensors."""
        name, scheme = codes.name, self._scheme
        prefix = re.sub("(qweight|packed|blocks)$", "", name)
        prefix += "_" * (prefix == name)

        def optional(suffix: str) -> FileTensor | None:
            return self._rest.pop(prefix + suffix, None)

        def part(suffix: str) -> FileTensor:
            if (tensor := optional(suffix)) is None:
                raise faulty(codes, f"has no {prefix}{suffix} beside it")
            return tensor

        matrices: Matrices
        if name.endswith(".qweight"):
            if scheme.method == "awq":
                matrices = Awq(codes, part, scheme)
            else:
                matrices = Gptq(codes, part, optional("g_idx"), scheme)
            return f"{prefix}weight", Deferred.of(matrices)
        if name.endswith("_blocks") and codes.dtype == "U8":
            # Unquantised, these stacks have their inputs first.
            return prefix[:-1], Deferred.of(Fp4(codes, part("scales"))).mT
        if name.endswith("_packed") and codes.dtype == "I32":
            zeros, order = optional("zero_point"), optional("g_idx")
            matrices = PackedIntegers(codes, part, zeros, order, scheme)
        elif name.endswith("_packed") and codes.dtype == "U8":
            matrices = Fp4(codes, part("scale"), optional("global_scale"), power=-1)
        elif name.endswith(".weight") and codes.dtype == "U8":
            matrices = Fp4(codes, part("scale"), part("scale_2"))
        elif codes.dtype in ("F8_E4M3", "I8") and (
            scales := optional("scale_inv") or optional("scale")
        ):
            if (zeros := optional("zero_point")) and read(zeros).view(torch.uint8).any():
                raise unsupported("8-bit numbers with zero points")
            matrices = Scaled(codes, scales, scheme)
        else:
            return None
        return prefix[:-1], Deferred.of(matrices)
