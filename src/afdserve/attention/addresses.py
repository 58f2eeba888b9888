"""Where FFN ranks are."""

import ipaddress
import socket

from afdserve.config import Endpoint


def is_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def resolve(endpoint: Endpoint) -> list[str]:
    """Its addresses in the family that has most, since a host with both would count twice."""
    try:
        found = socket.getaddrinfo(*endpoint, type=socket.SOCK_STREAM)
    except OSError:
        return []
    families = socket.AF_INET, socket.AF_INET6
    v4, v6 = (sorted({str(x[4][0]) for x in found if x[0] == family}) for family in families)
    return v6 if len(v6) > len(v4) else v4


def runs_here(process: str) -> bool:
    """Whether the FFN rank with this `local_address` is on this host, and alive though frozen."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(f"\0{process}")
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)
    return True
