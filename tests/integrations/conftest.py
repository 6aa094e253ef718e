import socket

import pytest


def pytest_collection_finish(session):
    """The frameworks listen on every interface, and look for routes to the outside."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit(
            "these tests need a network with only loopback: use ./run test integrations", returncode=2
        )
