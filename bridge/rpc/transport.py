"""What both ends must agree on: channel settings, limits, and the map between errors and status codes."""

import grpc

from bridge.errors import BridgeError, InputError, ServerError, UnknownModelError

SERVICE_NAME = "kaldi_bridge.v1.Bridge"
BLOCK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 64 << 20
MAX_UTTERANCE_BYTES = 1 << 30

# A vanished peer is noticed within a minute. The server must allow pings as often as clients send them.
_PING_MS = 20_000
_BOTH = (
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
CLIENT_OPTIONS = (
    *_BOTH,
    # http_proxy would capture even loopback addresses.
    ("grpc.enable_http_proxy", 0),
    # gRPC's own retries keep a copy of what was sent.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)
SERVER_OPTIONS = (
    *_BOTH,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    # Otherwise a second server silently shares the port.
    ("grpc.so_reuseport", 0),
)

_CODES: dict[type[BridgeError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    ServerError: grpc.StatusCode.UNAVAILABLE,
}


def status_code(error: BridgeError) -> grpc.StatusCode:
    """The code that a server answers `error` with."""
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)


def from_rpc_error(error: grpc.RpcError, server: object) -> BridgeError:
    """The error that a client raises."""
    kind = next((kind for kind, code in _CODES.items() if code == error.code()), BridgeError)
    if kind in (InputError, UnknownModelError):
        return kind(f"{error.details()} (server {server})")
    state = "is not answering" if kind is ServerError else "failed"
    return kind(f"the server at {server} {state}: {error.details()}")


def printable(text: str) -> str:
    """`text` as valid Unicode, which protobuf requires; keys and file names may hold any bytes."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
