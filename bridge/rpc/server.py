"""Start and stop a server."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bridge.engine.local import Engine, LocalModel
from bridge.model.source import ModelSource
from bridge.rpc.address import Address
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import add_BridgeServicer_to_server
from bridge.rpc.listening import bind, claim
from bridge.rpc.service import Service
from bridge.rpc.transport import SERVER_OPTIONS, SERVICE_NAME

log = logging.getLogger(__name__)

# Each open call holds a thread, started on demand. Calls beyond this are refused, not queued unseen.
MAX_CALLS = 1024


@contextmanager
def serving(engine: Engine, sources: Sequence[ModelSource], address: Address) -> Iterator[Address]:
    """Load the models, then serve them until the block ends. Gives the address to connect to."""
    with claim(address):
        models = [LocalModel(engine, source) for source in sources]
        server = grpc.server(
            ThreadPoolExecutor(MAX_CALLS, "call"), options=SERVER_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS
        )
        add_BridgeServicer_to_server(Service(engine, models), server)
        health_service = health.HealthServicer()
        health_service.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        address = bind(server, address)
        server.start()
        try:
            for model in models:
                log.info("Serving %s on %s at %s", model.name, engine.device, address)
            yield address
        finally:
            health_service.enter_graceful_shutdown()
            server.stop(grace=None).wait()
