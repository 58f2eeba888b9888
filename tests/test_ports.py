import socket

import pytest

from afdserve import ports
from afdserve.errors import ConfigError


def test_a_block_that_is_reserved_or_partly_in_use_is_passed_over(monkeypatch):
    with ports.reserve_ports(3) as one, ports.reserve_ports(3) as other:
        monkeypatch.setattr(ports, "BLOCK_STARTS", [one - 1, other - 1])
        with pytest.raises(ConfigError, match="No block of ports"):
            ports.free_ports()
    with socket.create_server(("127.0.0.1", one + 2)):
        assert {ports.free_ports(3) for _ in range(20)} == {other}


@pytest.mark.parametrize("count", [0, ports.BLOCK])
def test_a_count_beyond_a_block_is_refused(count):
    with pytest.raises(ConfigError, match=f"Cannot reserve {count} ports"):
        ports.free_ports(count)
