"""s3fs as the owner of credentials, endpoints and regions: its instances and its calls."""

import asyncio
import contextvars
import functools
import logging
import os
from collections.abc import Coroutine, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lazyckpt._base.errors import require
from lazyckpt._base.threads import Lock, wait_for
from lazyckpt._storage import retry
from lazyckpt._storage.remote.http.routing import by_scheme

R = TypeVar("R")

SIGNATURE_SECONDS = 900
_MAX_SESSIONS = 16

_sessions: dict[str, "Session"] = {}
_inherited: list["Session"] = []  # Collecting one in a forked child would disturb the parent's event loop.
_lock = Lock()
_in_our_call = contextvars.ContextVar("_in_our_call", default=False)

# At debug level these loggers print signatures and session tokens, so they are muted during our calls.
_MUTED = ("auth", "endpoint", "httpsession", "parsers")
for _logger in ("s3fs", *(f"{package}.{part}" for package in ("botocore", "aiobotocore") for part in _MUTED)):
    logging.getLogger(_logger).addFilter(lambda record: not _in_our_call.get())


def _after_fork() -> None:
    _inherited.extend(_sessions.values())
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def session_for(options: Mapping[str, Any], region: str | None, stale: "Session | None") -> "Session":
    """Making one takes a good part of a second, so checkpoints that are opened or unpickled alike share it."""
    settings = [item for item in sorted(os.environ.items()) if item[0].startswith("AWS_") or "PROXY" in item[0].upper()]
    key = repr((options, region, settings))
    with _lock:
        session = _sessions.pop(key, None)
        if session is None or session is stale:
            session = Session(options, region)
        _sessions[key] = session
        if len(_sessions) > _MAX_SESSIONS:
            del _sessions[next(iter(_sessions))]
        return session


class Session:
    def __init__(self, options: Mapping[str, Any], region: str | None) -> None:
        self.pid = os.getpid()
        # One attempt for each call: the retries are ours, where they resume, are counted, and end in time.
        config: dict[str, Any] = {"read_timeout": retry.TIMEOUT, "http_session_cls": _unredirected()}
        config |= {**(options.get("config_kwargs") or {}), "retries": {"total_max_attempts": 1}}
        client = {**(options.get("client_kwargs") or {}), **({"region_name": region} if region else {})}
        ours = {"config_kwargs": config, "client_kwargs": client, "cache_regions": False, "skip_instance_cache": True}
        self.fs = require("s3fs", "s3").S3FileSystem(**{**options, **ours, "asynchronous": False})
        self.fs.retries = 1
        self.client = self.run(self.fs.set_session())
        self.client.meta.events.register("before-call.s3", _stay_in_region)
        for operation in ("GetObject", "PutObject", "UploadPart"):  # those whose URLs are signed
            self.client.meta.events.register(f"before-parameter-build.s3.{operation}", _prefer_regional)
            self.client.meta.events.register(f"choose-signer.s3.{operation}", _sign_with_version_4)
        self.timeout: float = config["read_timeout"] or retry.TIMEOUT

    def run(self, work: Coroutine[Any, Any, R]) -> R:
        async def quietly() -> R:
            _in_our_call.set(True)
            return await work

        return wait_for(asyncio.run_coroutine_threadsafe(quietly(), self.fs.loop))

    def call(self, method: str, **parameters: Any) -> Any:
        return self.run(self.fs._call_s3(method, self.fs.req_kw, **parameters))

    def sign(self, parameters: Mapping[str, Any], method: str = "get_object") -> str:
        return self.run(self.client.generate_presigned_url(method, dict(parameters), SIGNATURE_SECONDS))

    def verify(self) -> Any:
        """The certificates to trust, looked up in botocore's order."""
        from botocore.httpsession import get_cert_path

        chosen = self.fs.client_kwargs.get("verify")
        if chosen is None:
            chosen = self.fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        return chosen and get_cert_path(chosen)

    def has_extras(self, method: str) -> bool:
        """Whether any of the `s3_additional_kwargs` applies to a call."""
        meta = self.client.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return not accepted.keys().isdisjoint(self.fs.s3_additional_kwargs)

    def obstacle(self) -> str | None:
        """An option that a signed URL on a connection of our own could not honour."""
        from botocore.utils import get_environ_proxies

        fs, config = self.fs, self.fs.config_kwargs
        endpoint = self.client.meta.endpoint_url
        found = {
            "a proxy": config.get("proxies") or urlsplit(endpoint).scheme in by_scheme(get_environ_proxies(endpoint)),
            "requester pays": fs.req_kw,
            "s3_additional_kwargs": self.has_extras("get_object"),
            "a session of the caller's": fs.storage_options.get("session"),
            "another signature version": config.get("signature_version", "s3v4") != "s3v4",
            "connection options": config.keys() & {"client_cert", "connector_args"},
            "another HTTP client": config["http_session_cls"] is not _unredirected(),
        }
        return next((reason for reason, present in found.items() if present), None)


def _prefer_regional(context: dict[str, Any], **_: Any) -> None:
    """botocore signs URLs for the global endpoint, which does not serve the newer regions."""
    context["use_global_endpoint"] = False


def _sign_with_version_4(signature_version: Any, **_: Any) -> str | None:
    """In the older regions botocore signs URLs with version 2, which newer buckets refuse.

    Setting `signature_version` would mend that too, but would also override the signers that botocore chooses for
    directory buckets and multi-region access points.
    """
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


def _stay_in_region(context: dict[str, Any], **_: Any) -> None:
    """Keep botocore from following a bucket to its region unseen: it signs URLs for its own region only."""
    context.setdefault("s3_redirect", {})["redirected"] = True


@functools.cache
def _unredirected() -> Any:
    """aiohttp would follow a redirect to any host with the session token and the customer's key."""
    from aiobotocore.httpsession import AIOHTTPSession

    class Unredirected(AIOHTTPSession):  # type: ignore[misc]
        def __init__(self, *arguments: Any, proxies: Mapping[str, str] | None = None, **named: Any) -> None:
            super().__init__(*arguments, proxies=by_scheme(proxies or {}), **named)  # botocore ignores ALL_PROXY

        async def _get_session(self, *arguments: Any, **named: Any) -> Any:
            session = await super()._get_session(*arguments, **named)
            return SimpleNamespace(request=functools.partial(session.request, allow_redirects=False))

    return Unredirected
