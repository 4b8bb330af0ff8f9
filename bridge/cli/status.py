"""`kaldi-bridge status`."""

import datetime

from bridge.cli.arguments import make_parser
from bridge.cli.server_arguments import add_access_arguments, connect
from bridge.client.balancer import wait_for_status
from bridge.errors import BridgeError
from bridge.rpc.codec import decode_profile
from bridge.rpc.generated import kaldi_bridge_pb2 as pb


def run(argv: list[str]) -> None:
    parser = make_parser("status", "kaldi-bridge status --wait 60")
    parser.add_argument("--server", metavar="ADDR[,ADDR]", help="default: $KALDI_BRIDGE_SERVER, then serve's default")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="wait for all of them to come up")
    add_access_arguments(parser)
    args = parser.parse_args(argv[1:])

    with connect(args.server, args) as client:
        answers = wait_for_status(client.servers, args.wait)
    for server in client.servers:
        if not isinstance(status := answers[server], BridgeError):
            print(f"server   {server.address}: serving", *_lines(status), sep="\n")
    if errors := [str(answer) for answer in answers.values() if isinstance(answer, BridgeError)]:
        raise BridgeError("; ".join(errors))


def _lines(status: pb.StatusResponse) -> list[str]:
    profile = decode_profile(status.profile)
    busy = profile.inference_seconds / status.uptime_seconds / (status.workers or 1)
    processes = f" in {status.workers} processes" * (status.workers > 1)
    errors = ", ".join(f"{count} {code}" for code, count in sorted(status.errors.items()))
    return [
        f"version  {status.version}, up {datetime.timedelta(seconds=round(status.uptime_seconds))}",
        f"device   {status.device}, {status.threads} threads{processes}, busy {busy:.0%} of that time",
        *(f"dropped  {device.failure}" for device in status.devices if device.failure),
        *(
            f"model    {m.name}: {m.input_dim} inputs, {m.output_dim} outputs, {m.precision}, id {m.id}, "
            f"on {m.device}, from {m.files}"
            for m in status.models
        ),
        *(f"stale    {m.name}: {m.usage.reload_error}" for m in status.models if m.usage.reload_error),
        *(
            f"words    {m.name}: from files{' and live streams' if m.recognizes_live else ''}"
            for m in status.models
            if m.recognizes
        ),
        f"audio    {status.audio_seconds:.0f} s recognised, {status.live_streams} live streams open",
        f"load     {status.open_streams} streams open, {status.waiting_frames} frames waiting",
        f"done     {status.utterances} utterances, {status.frames} frames",
        f"batches  {profile.batches:.0f}: {profile.batching()}",
        f"queue    {profile.queued_seconds / (profile.pieces or 1) * 1000:.1f} ms a piece",
        f"errors   {errors or 'none'}",
    ]
