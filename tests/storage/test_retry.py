"""Servers that fail, on each of the three ways that bytes come over HTTP."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from tests.endpoint import Endpoint
from tests.reference import assert_all_same, assert_same


@pytest.fixture(params=["s3", "s3fs", "http"])
def way(request, endpoint, weights):
    """The arguments of `open`."""
    if request.param == "http":
        return {"source": f"{endpoint.url}/models/last.pt", "storage_options": {"timeout": 1.5}}
    options = {"requester_pays": request.param == "s3fs", "config_kwargs": {"read_timeout": 1.5}}
    return {"source": "s3://models/last.pt", "storage_options": options}


PASSING = [
    lambda exchange: exchange.fail(503, "SlowDown"),
    lambda exchange: exchange.fail(500, "InternalError"),
    lambda exchange: exchange.reply(429, "<html>", {"Retry-After": "0"}),
    lambda exchange: exchange.serve(cut_after=0),
    lambda exchange: exchange.serve(cut_after=1000),
]


def test_passing_faults_are_retried_and_counted(way, endpoint, weights):
    endpoint.then(*PASSING)
    checkpoint = lazyckpt.open(**way)
    endpoint.then(*PASSING)
    assert_all_same(checkpoint.load(), weights)
    assert checkpoint.stats.requests == endpoint.totals[0] > 2 * len(PASSING)
    if not way["storage_options"].get("requester_pays"):  # aiohttp drops what it holds when a body is cut
        assert checkpoint.stats.bytes_read == endpoint.totals[1]


def test_silence_and_hanging_up_are_retried(way, endpoint, weights):
    checkpoint = lazyckpt.open(**way)
    endpoint.then(lambda exchange: exchange.stall(), *[lambda exchange: exchange.hang_up()] * 2)
    assert_same(checkpoint["b"].numpy(), weights["b"])


@pytest.mark.parametrize("way", ["s3", "http"], indirect=True)
def test_cut_bodies_resume_where_they_stopped(way, endpoint, weights):
    checkpoint = lazyckpt.open(**way)
    endpoint.log.clear()
    endpoint.intercept = lambda exchange: exchange.serve(cut_after=70_001)
    assert_same(checkpoint["a"].numpy(), weights["a"])
    assert endpoint.totals[0] > 2 * retry.ATTEMPTS
    assert endpoint.totals[1] < weights["a"].nbytes + 200


@pytest.mark.parametrize(("fault", "cause"), [(0, "HTTP 503"), (3, "cut|Error")])
def test_a_lasting_fault_is_one_clear_error(way, endpoint, weights, fault, cause):
    checkpoint = lazyckpt.open(**way)
    endpoint.log.clear()
    endpoint.intercept = PASSING[fault]
    with pytest.raises(OSError, match=f"last.pt: tensor 'a': gave up after 8 attempts: .*({cause})") as caught:
        checkpoint["a"].numpy()
    assert isinstance(caught.value, lazyckpt.CheckpointError)
    assert endpoint.totals[0] == retry.ATTEMPTS
    endpoint.then()
    assert_same(checkpoint["a"].numpy(), weights["a"])


def test_a_trickle_does_not_keep_a_read_going(way, endpoint):
    checkpoint = lazyckpt.open(**way)
    endpoint.intercept = lambda exchange: exchange.serve(cut_after=1)
    with pytest.raises(OSError, match="gave up"):
        checkpoint["a"].numpy()


def test_a_server_that_is_gone(endpoint):
    with Endpoint(endpoint.root) as gone:
        pass
    for source, options in ((f"{gone.url}/models/last.pt", {}), ("s3://models/last.pt", {"endpoint_url": gone.url})):
        with pytest.raises(OSError, match="last.pt: gave up .* cannot connect to 127.0.0.1"):
            lazyckpt.open(source, storage_options=options)


def test_a_server_that_cannot_list(endpoint, weights, folder):
    endpoint.intercept = lambda exchange: exchange.is_listing and exchange.fail(501, "NotImplemented")
    (folder / "last.pt").rename(folder / "last")
    assert list(lazyckpt.open("s3://models/last")) == list(weights)
    with pytest.raises(FileNotFoundError, match="s3://models/last.pt"):
        lazyckpt.open("s3://models/last.pt")


def test_connections_are_kept_and_replaced_once_closed(way, endpoint, weights):
    checkpoint = lazyckpt.open(**way)
    for _ in range(5):
        assert_same(checkpoint["c"].numpy(), weights["c"])
    assert len(endpoint.connections) == 1
    endpoint.drop_connections()
    assert_same(checkpoint["c"].numpy(), weights["c"])


def test_a_server_that_ignores_ranges(way, endpoint, weights, monkeypatch):
    endpoint.intercept = lambda exchange: exchange.serve(ranges=False)
    assert_all_same(lazyckpt.open(**way).load(), weights)
    monkeypatch.setattr(tuning, "max_skipped", 1000)
    with pytest.raises(OSError, match="last.pt: the server ignores requests for a range"):
        lazyckpt.open(**way)


@pytest.mark.parametrize(
    "wrong", [{"shift": 1}, {"headers": {"Content-Range": None}}, {"headers": {"Content-Range": "bytes 0-5/*"}}]
)
def test_a_reply_with_other_bytes_is_an_error(way, endpoint, wrong):
    checkpoint = lazyckpt.open(**way)
    endpoint.intercept = lambda exchange: exchange.serve(**wrong)
    with pytest.raises(lazyckpt.CheckpointError, match="last.pt: tensor 'b': the server"):
        checkpoint["b"].numpy()


@pytest.mark.parametrize("conditions", [True, False])
def test_a_file_replaced_between_two_attempts(way, endpoint, folder, conditions):
    checkpoint = lazyckpt.open(**way)

    def cut_and_replace(exchange):
        exchange.serve(cut_after=5000)
        os.utime(folder / "last.pt", (1, 1))

    endpoint.then(cut_and_replace, lambda exchange: exchange.serve(conditions=conditions))
    with pytest.raises(lazyckpt.SourceChangedError, match="replaced"):
        checkpoint["a"].numpy()


def test_a_file_removed_while_open(way, folder):
    checkpoint = lazyckpt.open(**way)
    (folder / "last.pt").unlink()
    with pytest.raises(lazyckpt.SourceChangedError, match="removed"):
        checkpoint.load()


@pytest.mark.parametrize(("way", "fault"), [("s3fs", "stall"), ("http", "stall"), ("http", "pause")], indirect=["way"])
def test_ctrl_c_stops_a_load_that_would_wait_for_long(way, endpoint, folder, fault):
    """The timeout and the pause both outlast the test's own wait, so only the signal can end the load."""
    patient = {"timeout": 600} if "timeout" in way["storage_options"] else {"config_kwargs": {"read_timeout": 600}}
    program = f"""if True:
        import lazyckpt, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        checkpoint = lazyckpt.open({way["source"]!r}, storage_options={way["storage_options"] | patient})
        try:
            lazyckpt.materialize([checkpoint["a"][0], checkpoint["a"][-1], checkpoint["b"][-1]])
        except KeyboardInterrupt:
            print("stopped")
    """
    waiting = threading.Event()

    def hold_up(exchange):
        if len(endpoint.log) > 2:
            waiting.set()
            exchange.stall() if fault == "stall" else exchange.fail(503, "SlowDown", {"Retry-After": "600"})

    endpoint.intercept = hold_up
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert waiting.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=20)[0] == "stopped\n"
        finally:
            child.kill()
