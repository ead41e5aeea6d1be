"""Other sites' pages in a browser: listed ones get CORS, and without a key the rest are refused.

Such a page shows in `Origin`. If its site has pointed its own name at the service's address (DNS
rebinding), the browser takes the service for part of that site, and the name shows in `Host`.
"""

import functools
import re
import socket
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from warmpix.errors import ForbiddenOriginError
from warmpix.settings import ServiceSettings

_PRIVATE_SUFFIXES = ".localhost", ".local", ".svc", ".internal"  # public DNS has no such names


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _name_of(authority: str) -> str:
    return re.sub(r"\.?(:[0-9]*)?$", "", authority, count=1)


def _is_listed(authority: str, allowed_hosts: str | None) -> bool:
    forms, entries = (
        (authority, _name_of(authority)),
        allowed_hosts.split(",") if allowed_hosts else [],
    )
    return any(form == entry or fnmatchcase(form, entry) for form in forms for entry in entries)


class ShareWithListedSites(CORSMiddleware):
    """Starlette's CORS for the origins in `allowed_hosts`, whose entries name no scheme."""

    def __init__(self, app: ASGIApp, allowed_hosts: str) -> None:
        super().__init__(app, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
        self._allowed = allowed_hosts

    def is_allowed_origin(self, origin: str) -> bool:
        return _is_listed(origin.lower().rpartition("://")[2], self._allowed)


def _refusal(header: str, value: str) -> ForbiddenOriginError:
    return ForbiddenOriginError(
        f"a service without a key refuses the {header} {value[:200]!r}; "
        "list that name in allowed_hosts (--allowed-hosts or WARMPIX_ALLOWED_HOSTS), "
        "or set WARMPIX_API_KEY"
    )


class RefuseOtherSites:
    """An access check that refuses requests whose Host or Origin is another site's."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._allowed = settings.allowed_hosts
        self._own_names = {socket.gethostname().lower(), settings.host.lower()}
        self._knows_host = functools.lru_cache(64)(self._is_known_host)

    def _is_known_host(self, host: str) -> bool:
        """Whether no other site can own the host: an address, a private name or a listed one."""
        name = _name_of(host)
        is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in self._own_names
        return is_private or _address(name) is not None or _is_listed(host, self._allowed)

    def __call__(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if not self._knows_host(host):
            raise _refusal("Host", host)
        # A proxy may have rewritten Host, but only a browser can say same-origin for a page.
        if b"origin" not in headers or headers.get(b"sec-fetch-site") == b"same-origin":
            return
        origin = headers[b"origin"].decode("latin-1").lower()
        authority = origin.rpartition("://")[2]
        if authority != host and not _is_listed(authority, self._allowed):
            raise _refusal("Origin", origin)
