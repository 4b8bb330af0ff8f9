"""A server's models by name, and their replacement while calls go on."""

import gc
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from bridge.allocator import release_free_memory
from bridge.engine.engine import Engine
from bridge.errors import BridgeError, InputError, UnknownModelError
from bridge.kaldi.text import printable
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.model_key import ModelKey
from bridge.server.served_model import ServedModel

log = logging.getLogger(__name__)

_REMEMBERED_IDS = 16
_CHECK_SECONDS = 1.0
# glibc keeps the peak of each of its arenas, of which there are eight a core, unless it is told to give memory back.
_TRIM_SECONDS = 10.0


def log_reload(replaced: int, models: int) -> None:
    """Say that a reload is over."""
    log.info("Reload done: %d of %d models replaced", replaced, models)


@dataclass
class _Entry:
    served: ServedModel
    replaced_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_IDS))
    usage: pb.Usage = field(default_factory=pb.Usage)


class Lease(NamedTuple):
    """The version of a model that one call keeps to its end."""

    served: ServedModel
    info: pb.Model


class Registry:
    """Calls lease a model. One thread of its own reloads, frees what was replaced, and watches the GPUs."""

    def __init__(self, engine: Engine, loaders: Mapping[str, Callable[[], ServedModel]]) -> None:
        self.engine, self._loaders = engine, loaders
        self._entries: dict[str, _Entry] = {}
        self._leases: Counter[ServedModel] = Counter()
        self._replaced: list[ServedModel] = []
        self._lock, self._has_news = threading.Lock(), threading.Event()
        self._reports: deque[Callable[[int, int], None]] = deque()
        self._is_closing = False

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Load every model, and keep them until the block ends."""
        try:
            for name, load in self._loaders.items():
                self._entries[name] = _Entry(load())
            self.engine.release_idle_gpus()
            threading.Thread(target=self._maintain, name="models", daemon=True).start()
            yield
        finally:
            self._is_closing = True
            self._has_news.set()
            for served in (*self.models, *self._replaced):
                served.close()

    @property
    def models(self) -> list[ServedModel]:
        """The current versions."""
        return [entry.served for entry in self._entries.values()]

    @property
    def failure(self) -> str:
        """Why the server cannot go on, if a model has no working device left."""
        stranded = (served.model for served in self.models if not served.model.device)
        return next((self.engine.scheduler.lanes[model.network.devices[0]].failure for model in stranded), "")

    def describe(self) -> list[pb.Model]:
        """Each model, with what it has done under its name."""
        with self._lock:
            return self._describe()

    def count(self, name: str, **amounts: float) -> None:
        """Add to the fields of a model's `Usage`."""
        with self._lock:
            usage = self._entries[name].usage
            for field_name, amount in amounts.items():
                setattr(usage, field_name, getattr(usage, field_name) + amount)

    @contextmanager
    def lease(self, key: ModelKey, *, for_words: bool = False) -> Iterator[Lease]:
        """The model for a call. An id names only weights, which is too little `for_words` if two models share them."""
        with self._lock:
            models = self._describe()
            try:
                info = key.find(models)
            except UnknownModelError as error:
                raise UnknownModelError(f"the server {error}") from None
            twins = [model.name for model in models if model.id == info.id]
            if for_words and not (key.name or key.graph_id) and len(twins) > 1:
                raise InputError(f"{' and '.join(twins)} have the same network, so the graph is unknown: name one")
            entry = self._entries[info.name]
            served = entry.served
            self._leases[served] += 1
            entry.usage.calls += 1
        try:
            yield Lease(served, info)
        finally:
            with self._lock:
                self._leases -= Counter([served])
                if served in self._replaced and served not in self._leases:
                    self._has_news.set()

    def request_reload(self, report: Callable[[int, int], None] = log_reload) -> None:
        """Have the models whose files have changed loaded again. It returns at once, and `report` is called after."""
        self._reports.append(report)
        self._has_news.set()

    def _describe(self) -> list[pb.Model]:
        models = [entry.served.describe(name) for name, entry in self._entries.items()]
        for model, entry in zip(models, self._entries.values(), strict=True):
            model.MergeFrom(pb.Model(replaced_ids=entry.replaced_ids, usage=entry.usage))
        return models

    def _maintain(self) -> None:
        trimmed = time.monotonic()
        while not self._is_closing:
            self._has_news.clear()
            if reports := [self._reports.popleft() for _ in range(len(self._reports))]:
                replaced = sum(map(self._reload, self._entries))
                for report in reports:
                    report(replaced, len(self._entries))
            if must_free := self._close_unused() or bool(reports):
                gc.collect()
            if must_free or time.monotonic() - trimmed >= _TRIM_SECONDS:
                release_free_memory()
                trimmed = time.monotonic()
            self.engine.check_gpus(shrink=must_free)
            self._has_news.wait(_CHECK_SECONDS if self.engine.gpus else _TRIM_SECONDS)

    def _reload(self, name: str) -> bool:
        entry = self._entries[name]
        old = entry.served
        try:
            new = _as_able(self._loaders[name](), old) if old.has_changed() else None
        except Exception as error:  # whatever went wrong, the old model must go on serving
            is_bug = not isinstance(error, BridgeError | OSError | MemoryError)
            log.error("Cannot reload %s, so it stays as it was: %s", name, error, exc_info=is_bug)
            with self._lock:
                entry.usage.failed_reloads += 1
                entry.usage.reload_error = printable(str(error) or repr(error))[:2000]
            return False
        with self._lock:
            entry.usage.reload_error = ""
            if not new:
                return False
            entry.served = new
            entry.usage.reloads += 1
            entry.replaced_ids.append(old.model.model_id)
            self._replaced.append(old)
        log.info("Reloaded %s from %s, on %s", name, new.model.name, new.model.device)
        return True

    def _close_unused(self) -> bool:
        with self._lock:
            unused = [served for served in self._replaced if served not in self._leases]
            self._replaced = [served for served in self._replaced if served in self._leases]
        for served in unused:
            served.close()
        return bool(unused)


def _as_able(new: ServedModel, old: ServedModel) -> ServedModel:
    """Accept a reloaded model, unless it fails at something that the callers of the old one count on."""
    if (old.system and not new.system) or (old.is_live and not new.is_live):
        problem = new.refusal
    elif not (problem := "" if old.trial_failure else new.trial_failure):
        return new
    new.close()
    raise InputError(problem)
