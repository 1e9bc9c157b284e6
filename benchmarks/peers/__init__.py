"""The other tools, which run in an environment of their own."""

import sys


def _block_network(event: str, arguments: tuple) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise PermissionError(f"a peer tried to reach the network: {event} {arguments}")


sys.addaudithook(_block_network)
