"""A model on the Hugging Face hub: its list of files, and their download into the hub's cache."""

import sys
from collections.abc import Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.utils import are_progress_bars_disabled, validate_repo_id
from tqdm import tqdm  # type: ignore[import-untyped]

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.command_lines import flag_value

TIMEOUT_S = 8.0
PARALLEL_FILES = 8
LOGGED_EVERY_S = 10.0
"""How often the bar is drawn into a log, which keeps every drawing."""


def _reason(error: Exception) -> str:
    for cause in (error, error.__cause__):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return f"the hub answers {status} for it"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be written ({error.strerror})"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _feeding(bar: tqdm) -> type[tqdm]:
    """What the hub's client takes for one file's bar. It is hidden, and advances `bar`."""
    is_sized = bool(bar.total)  # A mirror may list no sizes.

    class Part(tqdm):
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(disable=True)
            if not is_sized:
                bar.total = (bar.total or 0) + (total or 0)
            self.update(initial)

        def update(self, n: float | None = 1) -> None:
            with bar.get_lock():
                bar.update(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two the client counts bytes twice: as received, and as written."""

        set_transfer_postfix_str = update_transfer

    return Part


class HubModel:
    def __init__(self, name: str, flags: Sequence[str]) -> None:
        try:
            validate_repo_id(name)
        except ValueError:
            raise ConfigError(
                f"{name} does not exist. Give a model's folder, or its name on the hub."
            ) from None
        self.name, self._revision = name, flag_value(flags, "--revision")
        self._cache = flag_value(flags, "--download-dir")
        self._api = HfApi(token=flag_value(flags, "--hf-token"))

    def files(self) -> dict[str, int]:
        """Each with its size, or 0."""
        try:
            info = self._api.model_info(
                self.name, revision=self._revision, files_metadata=True, timeout=TIMEOUT_S
            )
        except Exception as error:  # The hub's and its HTTP client's errors share no base class.
            at = f" at revision {self._revision}" if self._revision else ""
            raise ConfigError(
                f"{self.name}{at} is not on this host, and {self._api.endpoint} did not list it: "
                f"{_reason(error)}. Check the name and your access (HF_TOKEN), or give the path "
                "of a downloaded copy."
            ) from None
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def cached(self) -> Path | None:
        """Its folder in the cache, however much of it is there."""
        for name in ("config.json", "params.json"):
            path = try_to_load_from_cache(self.name, name, self._cache, self._revision)
            if isinstance(path, str):
                return Path(path).parent
        return None

    def _download(self, name: str, revision: str | None, part: type[tqdm]) -> Path:
        try:
            return Path(
                self._api.hf_hub_download(
                    self.name, name, revision=revision, cache_dir=self._cache, tqdm_class=part
                )
            )
        except Exception as error:
            raise ConfigError(
                f"Cannot download {name} of {self.name}: {_reason(error)}. Check your access "
                "(HF_TOKEN), the network and the disk, and run the command again."
            ) from None

    def download_quietly(self, names: Sequence[str]) -> Path:
        """Returns their folder, whose name is the commit."""
        part = _feeding(tqdm(disable=True))
        folder = self._download(names[0], self._revision, part).parent
        for name in names[1:]:
            self._download(name, folder.name, part)
        return folder

    def download(self, files: Mapping[str, int], folder: Path) -> None:
        """With one bar for all. The cache's locks keep other processes from doing it too."""
        bar = tqdm(
            desc=f"Downloading {self.name}",
            total=sum(files.values()) or None,
            unit="B",
            unit_scale=True,
            mininterval=0.2 if sys.stderr.isatty() else LOGGED_EVERY_S,
            disable=are_progress_bars_disabled(),
        )
        part = _feeding(bar)
        # Ctrl-C does not wait for this pool's threads, as it would for an executor's.
        with bar, ThreadPool(PARALLEL_FILES) as pool:
            list(pool.imap_unordered(lambda name: self._download(name, folder.name, part), files))
