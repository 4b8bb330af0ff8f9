"""The options with which the commands that are not Kaldi's reach a server."""

import argparse

from bridge.rpc.client import Client
from bridge.rpc.security import CA_VARIABLE, INSECURE_VARIABLE, TOKEN_FILE_VARIABLE


def add_access_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare them."""
    add = parser.add_argument_group("for a server on another host").add_argument
    add("--tls-ca", metavar="FILE", help=f"the certificate to trust (or ${CA_VARIABLE})")
    add("--token-file", metavar="FILE", help=f"the server's token (or ${TOKEN_FILE_VARIABLE})")
    add("--insecure", action="store_true", help=f"do without TLS (or {INSECURE_VARIABLE}=1)")


def connect(address: str | None, args: argparse.Namespace) -> Client:
    """Act on them."""
    return Client(address, token_file=args.token_file, tls_ca=args.tls_ca, insecure=args.insecure)
