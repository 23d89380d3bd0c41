"""Where connections go: proxies, and the addresses of one name."""

import socket

import pytest

import lazyckpt
from tests.endpoint import Endpoint
from tests.reference import assert_all_same
from tests.servers import free_port


@pytest.mark.parametrize("source", ["s3://models/", "{}/models/last.pt"])
def test_all_proxy(endpoint, weights, monkeypatch, source):
    def requests_to(server):
        server.log.clear()
        assert_all_same(lazyckpt.open(source.format(endpoint.url)).load(), weights)
        return server.log

    with Endpoint(endpoint.root) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        assert not requests_to(proxy)  # NO_PROXY names loopback
        monkeypatch.delenv("NO_PROXY")
        assert not requests_to(endpoint) and proxy.log
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
        assert not requests_to(proxy)


def test_connections_spread_over_the_addresses_that_answer(endpoint, weights, monkeypatch):
    def resolve(host, port, *arguments, **named):
        ports = [free_port(), endpoint.server_port, other.server_port] if host == "store.test" else [port]
        return [real("127.0.0.1", each, *arguments, **named)[0] for each in ports]

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with Endpoint(endpoint.root) as other:
        for server in (endpoint, other):
            server.intercept = lambda exchange: exchange.serve(headers={"Connection": "close"})
        assert_all_same(lazyckpt.open("http://store.test/models/last.pt").load(), weights)
        assert endpoint.log and other.log
