"""One job's attempts. If its server dies, it goes on with another, and never with other weights or another graph."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bridge.client.balancer import ServerChannel, choose_server
from bridge.errors import BridgeError, ServerError, UnknownModelError
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.model_key import ModelKey

log = logging.getLogger(__name__)

# An utterance that kills every server it meets must not be sent for ever.
_LEAST_ATTEMPTS = 5


@dataclass
class ServerPool:
    """The servers that a model's jobs may use, how long to wait for them, and the one that new jobs try first."""

    servers: Sequence[ServerChannel]
    wait: float
    current: ServerChannel


class Job:
    """One piece of work's tie to a server, which moves to another server when that one fails.

    `key` is what its next call asks `server` for. Whoever makes progress sets `failures` to 0.
    """

    def __init__(
        self, pool: ServerPool, key: ModelKey, info: pb.Model, on_change: Callable[[pb.Model], None], *, for_words: bool
    ) -> None:
        """A `key` without an id takes whatever now has that name; `on_change` is told if that is not `info`."""
        self._pool, self._on_change, self._for_words = pool, on_change, for_words
        self.server, self.key, self.info = pool.current, key, info
        self.failures, self._since = 0, 0.0

    def note_answer(self, model: pb.Model) -> None:
        """From the first answer on, keep to what gave it."""
        # A job that chose by content keeps its own `info`, which has the subsampling of the client's folder.
        if model.id and not self.key.id:
            self.info, self.key = model, replace(self.key, files=f"the {model.name} that this job began with")
            self._on_change(model)
        if model.id:
            self.key = self._pinned(model)

    def _pinned(self, model: pb.Model) -> ModelKey:
        """The key for only that model's weights and, where words are wanted, its graph."""
        return replace(self.key, id=model.id, graph_id=model.graph_id if self._for_words else "")

    def recover(self, error: ServerError, unanswered: str) -> None:
        """Find a server with which to try again; or raise `error`, if it has gone on for too long."""
        self.failures, self._since = self.failures + 1, self._since if self.failures else time.monotonic()
        if self.failures >= _LEAST_ATTEMPTS and time.monotonic() - self._since > self._pool.wait:
            raise error
        if self.failures == 1:
            log.warning("Will send %s again, because %s", unanswered, error)
        time.sleep(min(0.05 * (self.failures - 1), 1))
        try:
            self.server, found = choose_server(self._pool.servers, self._match, self._pool.wait)
        except UnknownModelError as absence:
            raise BridgeError(f"the job cannot go on with other weights or another graph: {absence}") from None
        self._pool.current = self.server
        if self.key.name:
            self.key = replace(self.key, name=found.name)
            self._on_change(found)
        log.info("Going on with the server at %s", self.server.address)

    def _match(self, models: Sequence[pb.Model]) -> pb.Model:
        """Another server may have the same model under another name."""
        try:
            return self.key.find(models)
        except UnknownModelError:
            if any(model.id == self.info.id for model in models):
                key = self.key if self.key.graph_id else self._pinned(self.info)
                return replace(key, name="").find(models)
            raise
