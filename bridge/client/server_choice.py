"""Whether a command runs its model on a server. gRPC is imported only if one is named."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bridge.errors import UnknownModelError
from bridge.model.source import ModelSource
from bridge.rpc.address import ENVIRONMENT_VARIABLE

if TYPE_CHECKING:
    from bridge.client.remote_model import RemoteModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerChoice:
    """What a command was told about servers. The names are those of its options."""

    server: str | None
    """None leaves it to the environment, and an empty string means no server."""
    precision: str | None
    tls_ca: str | None
    token_file: str | None
    insecure: bool
    wait_seconds: float | None = None
    shared_memory: bool = True

    @property
    def address(self) -> str:
        """The servers' addresses, with commas; empty if none is named."""
        return os.environ.get(ENVIRONMENT_VARIABLE, "") if self.server is None else self.server

    def find(self, source: ModelSource, stack: ExitStack) -> "RemoteModel | None":
        """The served model, connected as long as `stack`; None if the command is to run it itself."""
        if not self.address:
            return None
        from bridge.client.client import Client

        client = Client(
            self.address,
            wait=self.wait_seconds,
            token_file=self.token_file,
            tls_ca=self.tls_ca,
            insecure=self.insecure,
            shared_memory=self.shared_memory,
        )
        try:
            return stack.enter_context(client).find(source, self.precision)
        except UnknownModelError as error:
            # Recipes also pass small networks of their own, which the environment's server is not expected to hold.
            if self.server:
                raise
            log.warning("Running in this process, because %s", error)
            client.close()
            return None
