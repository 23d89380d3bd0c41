"""S3 and its likes. s3fs makes the calls, except that data goes by signed URLs over our connections where it can."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lazyckpt._base.errors import SourceChangedError, require
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import Lock
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.remote.backend import RangeReply, Version, prefix_of, ranged
from lazyckpt._storage.remote.files import RemoteFile, RemoteLocation
from lazyckpt._storage.remote.http.connections import Client, Response
from lazyckpt._storage.remote.s3 import errors
from lazyckpt._storage.remote.s3 import session as s3_session
from lazyckpt._storage.remote.s3.errors import REGION_HEADER, ErrorReply
from lazyckpt._storage.remote.s3.session import Session
from lazyckpt._storage.remote.s3.uploads import MultipartUpload, checksum
from lazyckpt._storage.remote.scatter import BytesBody
from lazyckpt._storage.remote.stall import Meter, Pace
from lazyckpt._storage.remote.store import SAVE_TIMEOUT, StoreBackend
from lazyckpt._storage.retry import TransientError, Unsupported, log
from lazyckpt._storage.source import Source
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.upload import Buffers

R = TypeVar("R")

_MAX_SIGNED = 1024  # URLs kept
_REUSE_SECONDS = 30  # of a signed URL; a directory bucket's credentials may have little more left
_MISDIRECTED = (301, 307, 400, 401, 403)  # what a wrong region or a stale signature can draw
_CUSTOMER_KEY = ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
_ACCESS_POINT = r"arn:[^/]*:(?:outpost[/:][^/]+/)?(?:accesspoint|bucket)[/:][^/]+"


def location(url: str, open_state: OpenState) -> RemoteLocation:
    require("s3fs", "s3")
    scheme, _, rest = url.partition("://")
    address, _, version_id = rest.partition("?versionId=")
    match = re.fullmatch(f"({_ACCESS_POINT}|[^/]+)/?(.*)", address, re.DOTALL)
    if not match:
        raise ValueError(f"{url!r} names no bucket; write it like s3://bucket/key")
    bucket, key = match.groups()
    version_id = version_id or open_state.storage_options.get("version_id") or ""
    # A save gives back its paths as they were spelled. Reads have one spelling, by which the cache knows a file.
    shown = scheme if open_state.is_saving else "s3"
    version_ids = {key: str(version_id)} if version_id else {}
    return S3Backend(f"{shown}://{bucket}", bucket, version_ids, open_state).locate(key)


class S3Backend(StoreBackend):
    def __init__(self, root: str, bucket: str, version_ids: Mapping[str, str], open_state: OpenState) -> None:
        super().__init__(root, version_ids, open_state)
        self._bucket = bucket
        self._region: str | None = None  # set if the bucket turns out to be in another
        self._session: Session | None = None
        self._client: Client | None = None  # None if the options need the bytes to come through s3fs
        self._detour_until: dict[str, float] = {}  # by operation
        #: Whether the store may copy parts. It is asked no more once it has refused.
        self.copies_parts = True
        self._pace = Pace(retry.TIMEOUT)  # of the bytes that come through s3fs
        self._signed: dict[str, tuple[str, float]] = {}
        self._lock = Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_client": None, "_signed": {}, "_detour_until": {}}

    def identity(self, path: str) -> str:
        return f"{self._endpoint()} {self.name(path)}"

    def _endpoint(self) -> str:
        return self._with_session("", lambda session: session.client.meta.endpoint_url)

    def get(self, path: str, start: int, stop: int, pinned: Version | None) -> RangeReply:
        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        if pinned and pinned.tag:
            wanted["If-Match"] = f'"{pinned.tag}"'
        return self._with_session(path, partial(self._get, path, wanted))

    def _list(self, path: str, deep: bool) -> Iterator[tuple[str, Version | None]]:
        query: dict[str, Any] = {"Prefix": prefix_of(path)} | ({} if deep else {"Delimiter": "/"})
        while True:
            page = self._with_session(path, partial(self._call, method="list_objects_v2", **query))
            for item in page.get("Contents", ()):
                yield item["Key"], Version(item["Size"], _tag(item.get("ETag")))
            for item in page.get("CommonPrefixes", ()):
                yield item["Prefix"], None
            if not page.get("IsTruncated") or not page.get("NextContinuationToken"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def put_if(self, path: str, data: bytes, tag: str | None) -> None:
        if tag is None:
            with suppress(SourceChangedError):  # which a 412 becomes
                self.call(path, "put_object", Body=data, IfNoneMatch="*")
            return
        # A 412 after which the object is unchanged is no race. Ceph's gateway takes only a bare tag, and a store that
        # takes neither is left with the look before the write.
        conditions: list[dict[str, Any]] = [{"IfMatch": f'"{tag}"'}, {"IfMatch": tag}, {}]
        for condition in conditions:
            with suppress(SourceChangedError, FileNotFoundError):
                self.call(path, "put_object", Body=data, **condition)
                return
            if self._current_tag(path) != tag:
                return

    def _current_tag(self, path: str) -> str | None:
        try:
            return _tag(self.call(path, "head_object").get("ETag"))
        except FileNotFoundError:
            return None

    def copy(self, source: str, target: str) -> None:
        size = self.call(source, "head_object")["ContentLength"]
        MultipartUpload(self, target, size).copy_object(size, self._as_copy_source(source))

    def copy_source(self, source: Source) -> dict[str, Any] | None:
        """The parameters with which this store copies from the pinned version of a file. `None` if it is elsewhere."""
        file = source.location
        if not (isinstance(source, RemoteFile) and isinstance(file, RemoteLocation) and file.version):
            return None
        if not (isinstance(file.backend, S3Backend) and file.version.tag):
            return None
        if file.backend._endpoint() != self._endpoint():
            return None
        return {**file.backend._as_copy_source(file.path), "CopySourceIfMatch": f'"{file.version.tag}"'}

    def _as_copy_source(self, path: str) -> dict[str, Any]:
        # A customer's key has to be given twice: to decrypt the source, and to encrypt the copy.
        key = {f"CopySource{name}": value for name, value in self.extras.items() if name in _CUSTOMER_KEY}
        return {"CopySource": {"Bucket": self._bucket, **self._object(path)}, **key}

    def remove(self, path: str) -> None:
        self.call(path, "delete_object")

    def call(self, path: str, method: str, data: Buffers | None = None, **parameters: Any) -> Any:
        """A call about one object, repeated while it fails in a way that may pass. `data` is the body of an upload."""
        if data is None:
            work = partial(self._call, method=method, Key=path, **parameters)
        else:
            work = partial(self._put, path, method, data, parameters)
        return retry.retried(self.name(path), partial(self._with_session, path, work))

    @property
    def extras(self) -> Mapping[str, Any]:
        return self.open_state.storage_options.get("s3_additional_kwargs") or {}

    def _upload(self, path: str, expected_size: int) -> MultipartUpload:
        return MultipartUpload(self, path, expected_size)

    def _with_session(self, path: str, work: Callable[[Session], R]) -> R:
        """Follow the bucket to its region. If access is refused, look once for credentials that have changed."""
        session = stale = None
        for _ in range(3):
            try:
                session = self._connected(stale)
                return work(session)
            except Exception as error:
                failure, refused = errors.translated(error, self.name(path)), errors.reply_in(error)
            if session and refused and self._follow(session, refused):
                continue
            if stale or not session or not isinstance(failure, PermissionError) or session.fs.anon:
                break
            stale = session
        raise failure from None

    def _follow(self, session: Session, refused: ErrorReply) -> bool:
        """Move to the bucket's region, if that is why a request was refused."""
        if refused.status not in _MISDIRECTED:
            return False
        region = refused.region or (self._ask_region(session) if refused.suggests_another_region() else None)
        if not region or region == session.client.meta.region_name:
            return False
        self._region, self._session = region, None
        return True

    def _ask_region(self, session: Session) -> str | None:
        """The reply to HeadBucket names the region even where it is a refusal."""
        try:
            return self._call(session, "head_bucket")["ResponseMetadata"]["HTTPHeaders"].get(REGION_HEADER)
        except Exception as error:
            if isinstance(failure := errors.translated(error, self.name("")), TransientError):
                raise failure from None
            return refused.region if (refused := errors.reply_in(error)) else None

    def _connected(self, stale: Session | None = None) -> Session:
        with self._lock:
            session = self._session
            if session is None or session is stale or session.pid != os.getpid():
                options = {key: value for key, value in self.open_state.storage_options.items() if key != "version_id"}
                config = {"max_pool_connections": self.open_state.connections}
                config |= {"read_timeout": SAVE_TIMEOUT} if self.open_state.is_saving else {}
                options["config_kwargs"] = config | (options.get("config_kwargs") or {})
                session = s3_session.session_for(options, self._region, stale)
                self._signed, self._pace = {}, Pace(session.timeout)
                if reason := session.obstacle():
                    log.debug("%s: %s through s3fs, because of %s", self.name(""), self._activity, reason)
                    self._client = None
                else:
                    log.debug("%s: %s over direct connections", self.name(""), self._activity)
                    count = partial(self.open_state.count, 0)
                    self._client = Client(session.verify(), session.timeout, count, errors.TRUST_ADVICE)
                self._session = session
            return session

    @property
    def _activity(self) -> str:
        return "writing" if self.open_state.is_saving else "reading"

    def _get(self, path: str, wanted: Mapping[str, str], session: Session) -> RangeReply:
        def send(client: Client, session: Session, renew: bool) -> RangeReply | Response:
            response = client.get(self._url(session, path, renew), wanted)
            if response.status not in (200, 206, 416):
                return response
            return ranged(response.status, response.headers, _tag(response.headers.get("etag")), response)

        return self._direct(session, path, "GetObject", send, partial(self._get_through_s3fs, path, wanted))

    def _put(self, path: str, method: str, body: Buffers, parameters: Mapping[str, Any], session: Session) -> Any:
        def send(client: Client, session: Session, renew: bool) -> dict[str, str] | Response:
            parameter, header, value = checksum(body, session.client.meta.config)
            url = session.sign({"Bucket": self._bucket, "Key": path, parameter: value, **parameters}, method)
            response = client.send("PUT", url, {header: value, "Content-Length": str(sum(map(len, body)))}, body)
            if response.status // 100 != 2:
                return response
            response.read()
            return {"ETag": response.headers.get("etag", "")}

        def through_s3fs(session: Session) -> Any:
            return self._call(session, method, Key=path, Body=b"".join(body), **parameters)

        if session.has_extras(method):
            return through_s3fs(session)
        return self._direct(session, path, session.client.meta.method_to_api_mapping[method], send, through_s3fs)

    def _direct(
        self,
        session: Session,
        path: str,
        operation: str,
        send: Callable[[Client, Session, bool], R | Response],
        through_s3fs: Callable[[Session], R],
    ) -> R:
        """Make a request by a signed URL if that works, and else through s3fs.

        `send` is told whether to sign anew, and returns the response itself if that is a refusal.
        """
        for attempt in range(2):
            if (client := self._client) is None or time.monotonic() < self._detour_until.get(operation, 0):
                return through_s3fs(session)
            result = send(client, session, attempt > 0)
            if not isinstance(result, Response):
                return result
            status = result.status
            refused = errors.parse_reply(status, result.headers, result.text(), operation)
            failure = errors.refusal(refused, self.name(path))
            if status not in _MISDIRECTED or not isinstance(failure, PermissionError | Unsupported):
                raise failure
            if self._follow(session, refused):
                session = self._connected()
            elif "Token" in refused.code:
                raise failure
        # A policy can forbid signed URLs alone, so s3fs has the last word. The refusal may also have been a passing
        # one, so they get another chance later.
        reply = through_s3fs(session)
        message = "%s: %s through s3fs for a while, because a signed URL drew HTTP %s"
        log.debug(message, self.name(""), self._activity, status)
        self._detour_until[operation] = time.monotonic() + tuning.presigned_retry_after
        return reply

    def _url(self, session: Session, path: str, renew: bool) -> str:
        signed = self._signed
        url, since = signed.get(path, ("", 0.0))
        if renew or not url or time.time() - since > _REUSE_SECONDS:
            url = session.sign({"Bucket": self._bucket, **self._object(path)})
            if len(signed) >= _MAX_SIGNED:
                signed.clear()
            signed[path] = url, time.time()
        return url

    def _object(self, path: str) -> dict[str, str]:
        return {"Key": path, "VersionId": self._version_ids[path]} if path in self._version_ids else {"Key": path}

    def _call(self, session: Session, method: str, **parameters: Any) -> Any:
        self.open_state.count(0)
        return session.call(method, Bucket=self._bucket, **parameters)

    def _get_through_s3fs(self, path: str, wanted: Mapping[str, str], session: Session) -> RangeReply:
        parameters = {name.replace("-", ""): value for name, value in wanted.items()}
        try:
            result = self._call(session, "get_object", **self._object(path), **parameters)
        except Exception as error:
            if (refused := errors.reply_in(error)) and refused.status == 416:
                return ranged(416, refused.headers, "", BytesBody(b""))
            raise
        about = result["ResponseMetadata"]
        body = _StreamedBody(session, result["Body"], self._pace)
        return ranged(about["HTTPStatusCode"], about["HTTPHeaders"], _tag(result.get("ETag")), body)


class _StreamedBody:
    """The body of a reply to s3fs, brought over from its event loop a little at a time."""

    def __init__(self, session: Session, stream: Any, pace: Pace) -> None:
        self._session = session
        self._stream = stream
        self._meter = Meter(pace)
        self._held = BytesBody(b"")
        self._failure: str | None = None

    def readinto(self, buffer: memoryview) -> int:
        if not (count := self._held.readinto(buffer)) and not self._failure:
            self._held = BytesBody(self._session.run(self._next()))
            count = self._held.readinto(buffer)
        if not count and self._failure:
            raise TransientError(self._failure)
        return count

    async def _next(self) -> bytearray:
        data, since = bytearray(), time.monotonic()
        try:
            while len(data) < MIB and not self._failure and (chunk := await self._stream.read(MIB)):
                data += chunk
                self._failure, since = self._meter.received(len(chunk), since), time.monotonic()
        except Exception as error:
            self._failure = retry.described(error)
        return data

    def close(self) -> None:
        self._session.fs.loop.call_soon_threadsafe(self._stream.close)


def _tag(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')
