"""Attention-FFN disaggregation for vLLM: the `afd` command, the plugin, and docs/python.md."""

import sys

from afdserve._moved import Forwarder

__version__ = "0.1.0"

sys.meta_path.append(Forwarder())
