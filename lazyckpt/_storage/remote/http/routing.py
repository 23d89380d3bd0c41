"""Where a connection goes: to which proxy, and to which of a server's addresses."""

import itertools
import socket
from collections.abc import Mapping

_turns = itertools.count()


def by_scheme(proxies: Mapping[str, str]) -> dict[str, str]:
    """The environment's proxies, with ALL_PROXY for the schemes that have none. A SOCKS proxy there is passed over."""
    fallback = proxies.get("all", "")
    if fallback and ("://" not in fallback or fallback.startswith("http://")):
        return {"http": fallback, "https": fallback, **proxies}
    return dict(proxies)


def addresses(host: str, port: int) -> list[tuple[str, int]]:
    """A server's addresses in the order to try them. Those of the preferred family take turns at being first.

    S3 has several, each with a limited rate, and the resolver would send every connection to the same one.
    """
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    preferred = [(str(address[0]), int(address[1])) for family, *_, address in found if family == found[0][0]]
    others = [(str(address[0]), int(address[1])) for family, *_, address in found if family != found[0][0]]
    first = next(_turns) % len(preferred)
    return preferred[first:] + preferred[:first] + others
