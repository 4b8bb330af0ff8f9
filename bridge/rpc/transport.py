"""What both ends must agree on: channel settings, limits, and the map between errors and status codes."""

import re

import grpc

from bridge.errors import BridgeError, InputError, OverloadError, ServerError, UnknownModelError

SERVICE_NAME = "kaldi_bridge.v1.Bridge"
BLOCK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 64 << 20
MAX_UTTERANCE_BYTES = 1 << 30
MAX_KEY_BYTES = 2048
MAX_STREAMS = 512

# A vanished peer is noticed within a minute. The server must allow pings as often as clients send them.
_PING_MS = 20_000
_BOTH = (
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
CLIENT_OPTIONS = (
    *_BOTH,
    # http_proxy would capture even loopback addresses.
    ("grpc.enable_http_proxy", 0),
    # gRPC's own retries keep a copy of what was sent.
    ("grpc.enable_retries", 0),
    # Or all channels to an address would share one connection, and so one of the server's workers.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)
SERVER_OPTIONS = (
    *_BOTH,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    # A fixed window bounds what gRPC buffers for a stream that is not being read; probing would grow it.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", BLOCK_BYTES),
    # Otherwise a second server silently shares the port.
    ("grpc.so_reuseport", 0),
)

_CODES: dict[type[BridgeError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    OverloadError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ServerError: grpc.StatusCode.UNAVAILABLE,
}


def status_code(error: BridgeError) -> grpc.StatusCode:
    """The code that a server answers `error` with."""
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.ABORTED)


# How a call ends when its server is down, is full, or dies under it.
_WORTH_RETRYING = ("CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "UNKNOWN")


def from_rpc_error(error: grpc.RpcError, server: object) -> BridgeError:
    """The error that a client raises. Only a ServerError may go away by itself."""
    code, details = error.code(), error.details() or ""
    if re.search(
        r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|(?i:verification check failed|not in peer cert)", details
    ):
        return BridgeError(f"cannot verify the certificate of the server at {server}: {details}")
    if code.name in _WORTH_RETRYING:
        return ServerError(f"the server at {server} is not answering: {details}")
    kind = next((kind for kind, known in _CODES.items() if known == code), BridgeError)
    return kind(f"{details} (server {server})")
