"""`kaldi-bridge status`."""

from bridge.cli.arguments import make_parser
from bridge.rpc.client import Client


def run(argv: list[str]) -> None:
    parser = make_parser("status", "kaldi-bridge status --wait 60")
    parser.add_argument(
        "--server", metavar="ADDR", help="default: $KALDI_BRIDGE_SERVER, then serve's default"
    )
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="wait for it to come up")
    args = parser.parse_args(argv[1:])

    with Client(args.server) as client:
        status = client.status(max(args.wait, 0))
    print(f"server   {client.address}: serving, kaldi-bridge {status.version}")
    print(f"device   {status.device}, {status.threads} threads")
    for model in status.models:
        print(f"model    {model.name}: {model.input_dim} inputs, {model.output_dim} outputs, id {model.id}")
    print(f"load     {status.open_calls} calls open, {status.waiting_frames} frames waiting")
    print(f"done     {status.utterances} utterances, {status.frames} frames")
    print(f"batches  {status.batches}, of {status.pieces / max(status.batches, 1):.1f} pieces on average")
