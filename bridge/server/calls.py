"""What every call to a server has in common, by whatever protocol: it is counted and limited, and fails alone."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from urllib.parse import unquote

import grpc

from bridge.errors import BridgeError
from bridge.kaldi.text import printable
from bridge.rpc.transport import MAX_STREAMS, status_code

log = logging.getLogger(__name__)

RELAYED = ".from."
"""In the name of a socket that stands in for a client, what comes before the client's address."""


def peer_of(context: grpc.ServicerContext) -> str:
    """The address of a gRPC call's client. On a port, it ends with a colon and the client's port."""
    return unquote(context.peer()).rpartition(RELAYED)[2]


class FailedCallError(Exception):
    """A call's failure, as its caller is to be told. gRPC's codes name the kinds for every protocol."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Calls:
    """A server's open calls, and the failures so far."""

    def __init__(self) -> None:
        self._lock, self.open = threading.Lock(), 0
        self._errors: Counter[str] = Counter()

    @property
    def errors(self) -> dict[str, int]:
        """How many calls have failed or been refused, by the name of their code."""
        with self._lock:
            return dict(self._errors)

    def count_error(self, code: grpc.StatusCode) -> None:
        """Note a call that failed or was refused."""
        with self._lock:
            self._errors[code.name] += 1

    @contextmanager
    def call(self, peer: str, is_active: Callable[[], bool]) -> Iterator[None]:
        """Count a call while it lasts. Any failure is logged, and becomes a `FailedCallError`."""
        with self._lock:
            self.open += 1
            is_refused = self.open > MAX_STREAMS
        try:
            if not is_refused:
                yield
                return
            code, message = grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has its limit of {MAX_STREAMS} streams open"
        except FailedCallError as error:
            code, message = error.code, error.message
        except BridgeError as error:
            code, message = status_code(error), printable(str(error))[:2000]
        except (CancelledError, grpc.RpcError, ConnectionError):
            code, message = grpc.StatusCode.UNAVAILABLE, "the call was cut off"
        except Exception as error:
            log.exception("A bug in kaldi-bridge ended a call")
            code, message = grpc.StatusCode.ABORTED, printable(repr(error))[:2000]
        finally:
            with self._lock:
                self.open -= 1
        self.count_error(code if is_active() else grpc.StatusCode.CANCELLED)
        # A key is a client's text: repr keeps it from forging lines of the log.
        log.warning("A call from %s failed with %s: %r", peer, code.name, message)
        raise FailedCallError(code, message)
