"""Who may use the HTTP port. A browser runs any site's pages as its user, so the port's owner is not enough."""

import ipaddress
import socket
from collections.abc import Sequence

import grpc
from aiohttp import web
from yarl import URL

from bridge.errors import InputError
from bridge.rpc.address import TcpAddress
from bridge.rpc.credentials import is_local
from bridge.server.auth import NOT_THE_OWNER, Access, is_from_owner
from bridge.server.calls import FailedCallError

_Origin = tuple[str, str, int | None]


class Gate:
    """Checks each request before any of its body is read."""

    def __init__(self, address: TcpAddress, access: Access, origins: Sequence[str]) -> None:
        """Let in the port's own pages, and those of `origins`."""
        self._access, self._is_local = access, is_local(address)
        self._origins = set(map(_parse_origin, origins))
        if None in self._origins:
            wrong = next(origin for origin in origins if not _parse_origin(origin))
            raise InputError(f"--allow-origin {wrong}: expected a site such as https://example.com")
        listed = (origin[1] for origin in self._origins if origin)
        self._hosts = {name.lower() for name in ("localhost", address.host, socket.gethostname(), *listed)}

    def is_listed(self, request: web.Request) -> bool:
        """Whether the request is from a page of a site that has been let in."""
        return _parse_origin(request.headers.get("Origin", "")) in self._origins

    def check(self, request: web.Request) -> None:
        """Refuse a request that may not be answered."""
        self._check_site(request)
        if self._access.token and request.method != "OPTIONS":  # a browser asks for leave without the token
            in_address = (f"Bearer {token}" for token in request.query.getall("token", ()))
            if not self._access.accepts([*request.headers.getall("Authorization", ()), *in_address]):
                remedy = "send `Authorization: Bearer TOKEN`, or end the address with ?token=TOKEN"
                raise FailedCallError(grpc.StatusCode.UNAUTHENTICATED, f"the token is missing or wrong: {remedy}")
        if self._access.is_owner_only:
            ends = [request.get_extra_info(name) for name in ("peername", "sockname")]
            if not (all(ends) and is_from_owner(ends[0][1], ends[1][1])):
                raise FailedCallError(grpc.StatusCode.PERMISSION_DENIED, NOT_THE_OWNER)

    def _check_site(self, request: web.Request) -> None:
        """Refuse another site's page, also one that has pointed its own name at this host to pass for ours."""
        own, origin = _parse_origin(f"{request.scheme}://{request.host}"), request.headers.get("Origin")
        # Such a page has no token, and names its origin in any request but a plain GET.
        may_be_page = (
            self._is_local or origin or (request.method in ("GET", "HEAD") and "Upgrade" not in request.headers)
        )
        if not own or (may_be_page and not self._access.token and not self._is_own_name(own[1])):
            site = f"{request.scheme}://{request.host}"
        elif origin is not None and not self.is_listed(request) and _parse_origin(origin) != own:
            site = origin
        else:
            return
        remedy = "to let it in, start the server with --allow-origin and that address"
        raise FailedCallError(grpc.StatusCode.PERMISSION_DENIED, f"{site[:200]!a} is another site: {remedy}")

    def _is_own_name(self, host: str) -> bool:
        try:
            return host in self._hosts or bool(ipaddress.ip_address(host))
        except ValueError:
            return False


def _parse_origin(text: str) -> _Origin | None:
    """The scheme, host and port of a site's address; None if it is none."""
    try:
        url = URL(text)
        is_site = url.host and url.path == "/" and not (url.user or url.query_string)
        return (url.scheme.replace("ws", "http"), str(url.host).lower(), url.port) if is_site else None
    except ValueError:
        return None
