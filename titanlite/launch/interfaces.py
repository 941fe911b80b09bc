"""Choosing the ranks' network interface, where gloo's and NCCL's own choice is wrong."""

import os
import socket
import sys
from pathlib import Path

ROUTES = Path("/proc/net/route")


def is_loopback(address: str) -> bool:
    """Names are not resolved: a host's own name may be loopback to it, but not to other hosts."""
    return address in ("localhost", "::1") or address.startswith("127.")


def interface_variables(one_machine: bool) -> dict[str, str]:
    """The variables that choose the interface. Values that the user has set are kept."""
    chosen = {}
    if one_machine:  # Nothing needs to listen on the network.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        chosen = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    elif not _host_name_is_reachable() and (interface := _outward_interface()):
        chosen = {"GLOO_SOCKET_IFNAME": interface}  # Gloo would listen at the host name's address.
    return {name: os.environ.get(name, value) for name, value in chosen.items()}


def _host_name_is_reachable() -> bool:
    try:
        return not is_loopback(socket.gethostbyname(socket.gethostname()))
    except OSError:
        return False


def _outward_interface() -> str | None:
    """The interface of the default route, or else of the first route."""
    lines = ROUTES.read_text().splitlines()[1:] if ROUTES.exists() else []
    routes = sorted((line.split() for line in lines), key=lambda route: route[1] != "00000000")
    return routes[0][0] if routes else None
