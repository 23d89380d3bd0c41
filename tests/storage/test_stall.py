"""Connections that trickle, with the clock's constants scaled down."""

import time

import numpy as np
import pytest

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.remote import stall
from tests.reference import assert_same

VALUES = np.random.default_rng(0).random(40_000)


@pytest.fixture(params=["s3", "s3fs", "http"])
def tensor(request, endpoint, folder, monkeypatch):
    lazyckpt.save({"w": VALUES}, folder / "model.safetensors")
    url = f"{endpoint.url}/models" if request.param == "http" else "s3://models"
    options = {"requester_pays": True} if request.param == "s3fs" else {}
    monkeypatch.setattr(stall.Pace, "window", property(lambda _: 0.1, lambda *_: None), raising=False)
    monkeypatch.setattr(tuning, "stall_window", 0.1)
    monkeypatch.setattr(tuning, "stall_rate", 2_000_000)
    monkeypatch.setattr(tuning, "min_stall_rate", 1000)
    monkeypatch.setattr(tuning, "retry_timeout", 0.3)
    with lazyckpt.open(f"{url}/model.safetensors", storage_options=options) as checkpoint:
        endpoint.log.clear()
        yield checkpoint["w"]


def dripping(step):
    """An answer whose body comes `step` bytes at a time, 50 times a second."""

    def answer(exchange):
        def send_range(path, start, stop):
            for offset in range(start, stop, step):
                exchange.connection.sendall(path.read_bytes()[offset : min(stop, offset + step)])
                time.sleep(0.02)

        exchange.send_range = send_range
        exchange.serve()
        del exchange.send_range

    return answer


def test_the_rest_comes_on_another_connection(tensor, endpoint):
    endpoint.then(dripping(1))
    assert_same(tensor.numpy(), VALUES)
    first, second = (int(seen.headers["Range"][6:].partition("-")[0]) for seen in endpoint.log)
    assert first < second


@pytest.mark.parametrize("tensor", ["http"], indirect=True)
def test_headers_that_trickle_are_given_up(tensor, endpoint):
    def answer(exchange):
        exchange.hang_up()
        for byte in b"HTTP/1.1 206 Partial Content\r\nServer: " + b"x" * 10_000:
            exchange.connection.sendall(bytes([byte]))
            time.sleep(0.02)

    endpoint.then(answer)
    assert_same(tensor.numpy(), VALUES)


def test_a_link_that_is_slow_throughout_finishes(tensor, endpoint):
    endpoint.intercept = dripping(8000)
    assert_same(tensor.numpy(), VALUES)
    assert 2 <= len(endpoint.log) <= 4


def test_a_server_that_only_trickles_is_a_clear_error(tensor, endpoint):
    endpoint.intercept = dripping(1)
    with pytest.raises(OSError, match="gave up after .* the server sent only .* bytes a second"):
        tensor.numpy()
