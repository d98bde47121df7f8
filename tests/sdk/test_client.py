from types import MappingProxyType

import numpy as np
import pytest

import playground
from playground.protocol.errors import BadRequest


def test_options_accept_numpy_scalars_and_any_mapping(fast, reference_server):
    plain = {"n": 9, "temp": 0.5, "models": {"txl_holmes": 0.25}, "bias": {"▁the": 2}}
    others = {"n": np.int64(9), "temp": np.float64(0.5), "models": {"txl_holmes": np.float32(0.25)}}
    others["bias"] = MappingProxyType(plain["bias"])
    for interface in (fast, playground.Client(reference_server.url)):
        assert interface.generate(seed=1, **others) == fast.generate(seed=1, **plain)


def test_invalid_url_error_names_the_cause(reference_server):
    with pytest.raises(BadRequest, match="http://"):
        playground.Client(f"127.0.0.1:{reference_server.port}")
    with pytest.raises(ConnectionError, match="Playground server"):
        playground.Client(f"{reference_server.url}/v1").models()


def test_garbage_collected_client_closes_its_connection(reference_server):
    client = playground.Client(reference_server.url)
    client.models()
    (connection,) = client._idle
    del client
    assert not connection.connected
