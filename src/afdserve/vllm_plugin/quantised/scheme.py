"""What a checkpoint's config says of its quantisation. Importing this loads no torch or vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from afdserve.errors import ConfigError
from afdserve.experts.manifest import Kind

Settings = Mapping[str, Any]
CONFIG_KEYS = ("quantization_config", "compression_config")
MXFP4_GROUP, NVFP4_GROUP = 32, 16
FORMATS = (
    "FP8 (fp8, compressed-tensors, ModelOpt), 4-bit integers (AWQ, GPTQ, compressed-tensors), "
    "MXFP4 and NVFP4"
)
ALIASES = {
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
"""vLLM renames a method by version, platform and model, even within the config."""
MODELOPT_ALGORITHMS = (
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION",
)  # fmt: skip
COMPRESSED_FORMATS = (
    "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip


def unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"Weights stored as {what} cannot be loaded into host memory. Use a safetensors "
        f"checkpoint that is unquantised or in one of these formats: {FORMATS}."
    )


@dataclass(frozen=True)
class Scheme:
    """Only what the tensors' names, types and shapes cannot tell is taken from here."""

    settings: Settings

    @property
    def method(self) -> str:
        """The same on every device and vLLM."""
        # ModelOpt's own file names no method.
        default = "modelopt" if "quantization" in self.settings else "an unnamed method"
        name = str(self.settings.get("quant_method") or default).lower()
        return ALIASES.get(name, name)

    @property
    def weight_groups(self) -> list[Settings]:
        """compressed-tensors' settings for each kind of quantised weight."""
        groups = (self.settings.get("config_groups") or {}).values()
        return [group["weights"] for group in groups if group.get("weights")]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that may share a scale."""
        sources = [self.settings, *self.weight_groups]
        sources += (self.settings.get("dynamic") or {}).values()
        groups = [x.get("group_size") or x.get("q_group_size") or 0 for x in sources]
        tiles = [x.get("weight_block_size") or x.get("block_structure") for x in sources]
        return [(1, size) for size in groups if size > 0] + [(x[0], x[1]) for x in tiles if x]

    @property
    def algorithm(self) -> str:
        """ModelOpt's name for the format."""
        return str(self.settings.get("quantization", self.settings).get("quant_algo")).upper()

    @property
    def kind(self) -> Kind:
        """The narrowest of its formats, which is that of the experts."""
        narrow = {x.get("type", "int"): x for x in self.weight_groups if x.get("num_bits") == 4}
        if self.method == "mxfp4" or narrow.get("float", {}).get("group_size") == MXFP4_GROUP:
            return "mxfp4"
        if "float" in narrow or "FP4" in self.algorithm:
            return "nvfp4"
        return "int4" if narrow or self.method in ("awq", "gptq") else "fp8"

    @property
    def gptq_format(self) -> str:
        named = self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq"
        return "marlin" if self.settings.get("is_marlin_format") else str(named).lower()

    def check(self) -> None:
        """Raises `ConfigError` unless a CPU can load it."""
        try:
            obstacle = self._obstacle()
        except (AttributeError, KeyError, TypeError) as error:
            raise ConfigError(
                f"The model's quantization_config is malformed ({error!r}). Download it again."
            ) from None
        if obstacle:
            raise unsupported(obstacle)

    def _obstacle(self) -> str | None:
        settings, method = self.settings, self.method
        if method in ("awq", "gptq"):
            if (bits := settings.get("bits", settings.get("w_bit"))) != 4:
                return f"{bits}-bit {method}"
            layout = str(settings.get("version", "gemm")) if method == "awq" else self.gptq_format
            known = layout.lower() in ("gemm", "gptq", "gptq_v2")
            return None if known else f"{method} in the {layout} layout"
        if method == "modelopt":
            return None if self.algorithm in MODELOPT_ALGORITHMS else f"ModelOpt {self.algorithm}"
        if method == "compressed-tensors":
            return self._compressed_obstacle()
        if method == "fp8" and settings.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
            return f"FP8 {settings['fmt']}"
        return None if method in ("fp8", "mxfp4") else method

    def _compressed_obstacle(self) -> str | None:
        settings = self.settings
        if settings.get("transform_config"):
            return "compressed-tensors with transforms"
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            return f"compressed-tensors {sparse}"
        # Dense layers may be in 8-bit integers, so long as something is in a format for experts.
        kinds = {f"{x.get('type', 'int')}{x.get('num_bits', 8)}" for x in self.weight_groups}
        if kinds and (kinds == {"int8"} or kinds - {"int4", "int8", "float4", "float8"}):
            return f"compressed-tensors {' and '.join(sorted(kinds))}"
        if kinds and settings.get("format") not in COMPRESSED_FORMATS:
            return f"compressed-tensors {settings.get('format')}"
        return None


def scheme_of(config: Settings, hf_quant_config: Settings | None = None) -> Scheme | None:
    """From the contents of config.json and hf_quant_config.json. None if it is not quantised."""
    owners = config, config.get("text_config") or {}
    found = [owner.get(key) for owner in owners for key in CONFIG_KEYS]
    settings = next(filter(None, [*found, hf_quant_config]), None)
    if settings is None:
        return None
    return Scheme(settings if isinstance(settings, Mapping) else {"quant_method": settings})
