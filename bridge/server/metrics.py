"""A server's plain HTTP port: Prometheus metrics, and the probes of orchestrators."""

import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from bridge.errors import InputError, error_context
from bridge.rpc.address import TcpAddress, parse_address
from bridge.rpc.credentials import is_local
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.lifecycle import Server

_MODEL_COUNTERS = {
    "calls": "Calls begun",
    "utterances": "Utterances answered",
    "frames": "Output frames sent",
    "audio_seconds": "Audio recognised",
    "reloads": "Times that the model was replaced",
    "failed_reloads": "Reloads that left the old model serving",
}


class Monitor(Collector):
    """Answers for a server, which is loading its models until `server` is set."""

    def __init__(self) -> None:
        self.server: Server | None = None
        registry = CollectorRegistry()
        registry.register(self)
        self._metrics: Callable[[WSGIEnvironment, StartResponse], Iterable[bytes]] = make_wsgi_app(registry)

    @contextmanager
    def listening(self, address: TcpAddress) -> Iterator[TcpAddress]:
        """Answer HTTP at `address` until the block ends. Gives it with the port that 0 stood for."""
        with error_context(f"cannot listen on {address}"):

            class Listener(ThreadingWSGIServer):
                address_family = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0][0]

            server = Listener((address.host, address.port), _QuietHandler)
        server.set_app(self._answer)
        with server:
            threading.Thread(target=server.serve_forever, args=[0.1], name="metrics", daemon=True).start()
            try:
                yield TcpAddress(address.host, server.server_port)
            finally:
                server.shutdown()

    def collect(self) -> Iterable[Metric]:
        if not self.server:
            return _of_processes([os.getpid()])
        status = self.server.status()
        return [*_totals(status), *_by_model(status), *_by_device(status), *_of_processes(self.server.pids)]

    def _answer(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (path := request["PATH_INFO"]) not in ("/healthz", "/readyz"):
            return self._metrics(request, start_response)
        state = _state(self.server) if self.server else "loading"
        is_good = state != "failed" if path == "/healthz" else state == "serving"
        start_response("200 OK" if is_good else "503 Service Unavailable", [("Content-Type", "text/plain")])
        return [f"{state}\n".encode()]


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


def _state(server: Server) -> str:
    return "failed" if server.failure else "draining" if server.is_draining else "serving"


def _of_processes(pids: list[int]) -> list[Metric]:
    """Prometheus's usual metrics of a process, added up over all of the server's."""
    first, *others = ({m.name: m for m in ProcessCollector(pid=pid.__int__, registry=None).collect()} for pid in pids)
    for name in first.keys() - {"process_start_time_seconds"}:
        value = sum(each[name].samples[0].value for each in (first, *others) if name in each)
        first[name].samples = [first[name].samples[0]._replace(value=value)]
    return list(first.values())


def _totals(status: pb.StatusResponse) -> Iterator[Metric]:
    profile = status.profile
    for name, doc, value in (
        *((name, _MODEL_COUNTERS[name], getattr(status, name)) for name in ("utterances", "frames", "audio_seconds")),
        ("inference_seconds", "Time spent running batches", profile.inference_seconds),
        ("input_frames", "Input frames run, context included", profile.frames),
        ("padding_frames", "Padding frames run", profile.padded_frames - profile.frames),
    ):
        yield CounterMetricFamily(f"kaldi_bridge_{name}", doc, value)
    yield GaugeMetricFamily("kaldi_bridge_open_streams", "Calls in progress", status.open_streams)
    yield GaugeMetricFamily("kaldi_bridge_live_streams", "Live streams in progress", status.live_streams)
    yield GaugeMetricFamily("kaldi_bridge_waiting_frames", "Input frames in the queue", status.waiting_frames)
    yield SummaryMetricFamily(
        "kaldi_bridge_queue_seconds", "Each piece's wait for the device", int(profile.pieces), profile.queued_seconds
    )
    yield SummaryMetricFamily(
        "kaldi_bridge_batch_fill", "Each batch's share of the frame budget", round(profile.batches), profile.fill
    )
    errors = CounterMetricFamily("kaldi_bridge_errors", "Calls that failed or were refused", labels=["code"])
    for code in sorted({"INVALID_ARGUMENT", "UNAUTHENTICATED", *status.errors}):
        errors.add_metric([code], status.errors.get(code, 0))
    yield errors


def _by_model(status: pb.StatusResponse) -> Iterator[Metric]:
    for name, doc in _MODEL_COUNTERS.items():
        counter = CounterMetricFamily(f"kaldi_bridge_model_{name}", doc, labels=["model"])
        for model in status.models:
            counter.add_metric([model.name], getattr(model.usage, name))
        yield counter
    info = GaugeMetricFamily("kaldi_bridge_model_info", "What is served", labels=["model", "id", "device"])
    stale = GaugeMetricFamily("kaldi_bridge_model_reload_error", "1 if the last reload failed", labels=["model"])
    for model in status.models:
        info.add_metric([model.name, model.id, model.device], 1)
        stale.add_metric([model.name], bool(model.usage.reload_error))
    yield from (info, stale)


def _by_device(status: pb.StatusResponse) -> Iterator[Metric]:
    up = GaugeMetricFamily("kaldi_bridge_device_up", "0 once a device has been dropped", labels=["device"])
    batches = CounterMetricFamily("kaldi_bridge_device_batches", "Batches run", labels=["device"])
    for device in status.devices:
        up.add_metric([device.name], not device.failure)
        batches.add_metric([device.name], device.batches)
    yield from (up, batches)


def metrics_address(text: str, insecure: bool) -> TcpAddress:
    """The address for `--metrics [HOST:]PORT`."""
    address = parse_address(f"127.0.0.1:{text}" if text.isdigit() else text)
    if not isinstance(address, TcpAddress) or not (insecure or is_local(address)):
        raise InputError(f"--metrics {text}: expected a loopback port, or --insecure, since metrics need no token")
    return address
