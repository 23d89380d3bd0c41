import pytest

from tests.relay import Relay
from tests.servers import aim_at


@pytest.fixture
def relay(s3, monkeypatch):
    """Stands between lazyckpt and the server of `s3`, whose own `fs` goes around it."""
    with Relay(s3.endpoint) as relay:
        aim_at(relay.url, monkeypatch)
        yield relay
