import http.client
import socket
from unittest import mock

import numpy as np
import pytest

import lazyckpt
from lazyckpt._storage.remote.http.connections import Response, Route
from lazyckpt._storage.remote.stall import Pace
from tests.endpoint import Endpoint
from tests.reference import assert_same
from tests.servers import write_certificates


@pytest.mark.parametrize("fault", [None, "cut", "silence"])
def test_bulk_reads_over_tls(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    values = np.random.default_rng(0).random(3_000_001)
    lazyckpt.save({"w": values}, tmp_path / "model.safetensors")
    options = {"verify": write_certificates(tmp_path), "timeout": 2}
    with Endpoint(tmp_path, certs=tmp_path) as server:
        checkpoint = lazyckpt.open(f"{server.url}/model.safetensors", storage_options=options)

        def misbehave(exchange):
            if fault == "cut":
                exchange.serve(cut_after=1_000_003)
            elif fault == "silence" and exchange.seen is server.log[1]:
                exchange.serve(cut_after=300_001)
                exchange.stall()

        server.intercept = misbehave
        assert_same(checkpoint.load()["w"], values)
        assert values.nbytes < checkpoint.stats.bytes_read < values.nbytes + 200_000  # no byte came twice
        assert (checkpoint.stats.requests > 4) == bool(fault)


def test_a_reply_that_is_interrupted_before_its_headers_is_closed():
    """Left to the collector, it prints an error from Python 3.13 on."""
    begin = mock.patch.object(http.client.HTTPResponse, "begin", autospec=True, side_effect=KeyboardInterrupt)
    with socket.socket() as sock, begin as begun, pytest.raises(KeyboardInterrupt):
        Response("", Route("127.0.0.1", 80, None, None), sock, 1, Pace(1), "GET")
    assert begun.call_args.args[0].closed
