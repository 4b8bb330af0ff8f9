"""Add up the statuses of a server's workers, so that to its clients and its metrics it is one server."""

from collections.abc import Iterable, Sequence

from google.protobuf.message import Message

from bridge.rpc.generated import kaldi_bridge_pb2 as pb

_LOAD = ("open_streams", "waiting_frames", "live_streams")
_WORK = ("utterances", "frames", "audio_seconds")


def add_up(parts: Sequence[pb.StatusResponse]) -> pb.StatusResponse:
    """One status for workers that have the same models and devices. A reload shows once it has reached them all."""
    if not parts:
        return pb.StatusResponse()
    (total := pb.StatusResponse()).CopyFrom(max(parts, key=lambda part: part.uptime_seconds))
    _sum(total, parts, (*_LOAD, *_WORK))
    _sum(total.profile, [part.profile for part in parts], pb.Profile.DESCRIPTOR.fields_by_name)
    for code in {code for part in parts for code in part.errors}:
        total.errors[code] = sum(part.errors.get(code, 0) for part in parts)
    for device, *devices in zip(total.devices, *(part.devices for part in parts), strict=True):
        _sum(device, devices, ["batches"])
    for model, *models in zip(total.models, *(part.models for part in parts), strict=True):
        usages = [each.usage for each in models]
        model.CopyFrom(min(models, key=lambda each: each.usage.reloads))
        _sum(model.usage, usages, ("calls", *_WORK))
        model.usage.failed_reloads = max(usage.failed_reloads for usage in usages)
        model.usage.reload_error = max(usage.reload_error for usage in usages)
    return total


def _sum(total: Message, parts: Sequence[Message], names: Iterable[str]) -> None:
    for name in names:
        setattr(total, name, sum(getattr(part, name) for part in parts))
