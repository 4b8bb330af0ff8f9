"""What the HTTP port's handlers share: their threads, their models, and their patience with a slow caller."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import TypeVar

import grpc

from bridge.rpc.model_key import ModelKey
from bridge.server import admission
from bridge.server.calls import FailedCallError
from bridge.server.registry import Lease, Registry

T = TypeVar("T")


async def on_thread(work: Callable[[], T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Do blocking work on a thread of its own, and wait as `finished` does."""
    return await finished(asyncio.get_running_loop().run_in_executor(None, work), on_cancel)


async def finished(future: asyncio.Future[T], on_cancel: Callable[[], object]) -> T:
    """Wait for another thread's work. If the call is cancelled, that is told and waited for, as it uses the model."""
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


@asynccontextmanager
async def without_stalls(what: str) -> AsyncIterator[asyncio.Timeout]:
    """End the call if the block waits too long for the caller to do `what`."""
    try:
        async with asyncio.timeout(admission.STALL_SECONDS) as timeout:
            yield timeout
    except TimeoutError:
        message = f"it took over {admission.STALL_SECONDS} s to {what}"
        raise FailedCallError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None


def recognisers(registry: Registry) -> list[str]:
    """The names of the models that give words."""
    return [model.name for model in registry.describe() if model.recognizes]


def lease_recogniser(registry: Registry, name: str) -> AbstractContextManager[Lease]:
    """The model of that name or, with none, the first that gives words. A name is never taken for a path."""
    return registry.lease(ModelKey(name or next(iter(recognisers(registry)), "")), for_words=True)
