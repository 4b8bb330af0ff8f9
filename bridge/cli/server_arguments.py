"""The arguments with which `decode`, `status` and `doctor` reach a server."""

import argparse
from typing import TYPE_CHECKING

from bridge.rpc.address import CA_VARIABLE, INSECURE_VARIABLE, TOKEN_FILE_VARIABLE

if TYPE_CHECKING:
    from bridge.client.client import Client


def add_access_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare --tls-ca, --token-file and --insecure."""
    add = parser.add_argument_group("for a server on another host").add_argument
    add("--tls-ca", metavar="FILE", help=f"the certificate to trust (or ${CA_VARIABLE})")
    add("--token-file", metavar="FILE", help=f"the server's token (or ${TOKEN_FILE_VARIABLE})")
    add("--insecure", action="store_true", help=f"do without TLS (or {INSECURE_VARIABLE}=1)")


def connect(address: str | None, args: argparse.Namespace) -> "Client":
    """A client that uses the arguments of `add_access_arguments`."""
    from bridge.client.client import Client  # gRPC is slow to import, and a command may have no server

    return Client(address, token_file=args.token_file, tls_ca=args.tls_ca, insecure=args.insecure)
