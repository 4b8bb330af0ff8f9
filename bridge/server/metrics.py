"""A server's status as Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from bridge.errors import InputError, error_context
from bridge.rpc.address import TcpAddress, parse_address
from bridge.rpc.credentials import is_local
from bridge.rpc.generated import kaldi_bridge_pb2 as pb


@contextmanager
def exporting(status: Callable[[], pb.StatusResponse], address: TcpAddress) -> Iterator[TcpAddress]:
    """Answer HTTP at `address` until the block ends. Gives it with the port that 0 stood for."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    with error_context(f"cannot listen on {address}"):
        server, _ = start_http_server(address.port, address.host, registry)
    with server:
        try:
            yield TcpAddress(address.host, server.server_port)
        finally:
            server.shutdown()


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], pb.StatusResponse]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        profile = status.profile
        for name, doc, value in (
            ("utterances", "Utterances answered", status.utterances),
            ("frames", "Output frames sent", status.frames),
            ("audio_seconds", "Audio recognised", status.audio_seconds),
            ("inference_seconds", "Time spent running batches", profile.inference_seconds),
            ("input_frames", "Input frames run, context included", profile.frames),
            ("padding_frames", "Padding frames run", profile.padded_frames - profile.frames),
        ):
            yield CounterMetricFamily(f"kaldi_bridge_{name}", doc, value)
        yield GaugeMetricFamily("kaldi_bridge_open_streams", "Calls in progress", status.open_streams)
        yield GaugeMetricFamily("kaldi_bridge_live_streams", "Live streams in progress", status.live_streams)
        yield GaugeMetricFamily("kaldi_bridge_waiting_frames", "Input frames in the queue", status.waiting_frames)
        yield SummaryMetricFamily(
            "kaldi_bridge_queue_seconds",
            "Each piece's wait for the device",
            int(profile.pieces),
            profile.queued_seconds,
        )
        yield SummaryMetricFamily(
            "kaldi_bridge_batch_fill", "Each batch's share of the frame budget", round(profile.batches), profile.fill
        )
        errors = CounterMetricFamily("kaldi_bridge_errors", "Calls that failed or were refused", labels=["code"])
        for code in sorted({"INVALID_ARGUMENT", "UNAUTHENTICATED", *status.errors}):
            errors.add_metric([code], status.errors.get(code, 0))
        yield errors


def metrics_address(text: str, insecure: bool) -> TcpAddress:
    """The address for `--metrics [HOST:]PORT`."""
    address = parse_address(f"127.0.0.1:{text}" if text.isdigit() else text)
    if not isinstance(address, TcpAddress) or not (insecure or is_local(address)):
        raise InputError(f"--metrics {text}: expected a loopback port, or --insecure, since metrics need no token")
    return address
