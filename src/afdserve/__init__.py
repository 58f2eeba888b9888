"""Attention-FFN disaggregation for vLLM. The interface is the `afd` command and the plugin."""

__version__ = "0.1.0"
