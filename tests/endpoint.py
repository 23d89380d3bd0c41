"""A folder served on loopback, as S3 buckets and as a web site at once. It keeps count, and can misbehave."""

import base64
import hashlib
import json
import re
import select
import socket
import ssl
import sys
import threading
import time
import uuid
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from zlib_ng import zlib_ng

STEP = 1 << 20
FOLDER = "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>"
BEGUN = "<InitiateMultipartUploadResult><UploadId>{}</UploadId></InitiateMultipartUploadResult>"
FILE = "<Contents><Key>{}</Key><Size>{}</Size><ETag>{}</ETag></Contents>"


def etag(path):
    status = path.stat()
    return f'"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"'


class Exchange(BaseHTTPRequestHandler):
    """One connection. An endpoint's `intercept` may answer a request with `reply`, `fail`, `serve` or `stall`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_GET(self):
        parts = urlsplit(self.path)
        self.key, self.query = unquote(parts.path).lstrip("/"), dict(parse_qsl(parts.query, keep_blank_values=True))
        self.is_listing, self.answered = "list-type" in self.query or "prefix" in self.query, False
        self.seen = Seen(self.key, self.path, self.headers, self.is_listing)
        self.seen.received = len(self.body) if self.command == "PUT" else 0
        self.server.log.append(self.seen)
        time.sleep(self.server.latency)
        self.server.intercept(self)
        if not self.answered:
            reading = self.list if self.is_listing else self.serve
            {"PUT": self.store, "POST": self.post, "DELETE": self.delete}.get(self.command, reading)()

    do_HEAD = do_DELETE = do_GET

    def do_PUT(self):
        self.body = self.receive(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    do_POST = do_PUT

    def receive(self, length):
        began, body = time.monotonic(), self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError
        self.keep_rate(began, length)
        return body

    def keep_rate(self, began, count):
        if self.server.rate:
            time.sleep(max(0, began + count / self.server.rate - time.monotonic()))

    def is_damaged(self):
        digests = {
            "x-amz-checksum-crc32": lambda: zlib_ng.crc32(self.body).to_bytes(4),
            "Content-MD5": lambda: hashlib.md5(self.body).digest(),
        }
        given = [name for name in digests if name in self.headers]
        return any(base64.b64decode(self.headers[name]) != digests[name]() for name in given)

    def store(self, conditions=True):
        data, reply = self.body, ""
        if source := self.headers.get("x-amz-copy-source"):
            if not (path := self.server.root / unquote(urlsplit(source).path).lstrip("/")).is_file():
                return self.fail(404, "NoSuchKey")
            if conditions and self.headers.get("x-amz-copy-source-if-match", etag(path)) != etag(path):
                return self.fail(412, "PreconditionFailed")
            span = self.headers.get("x-amz-copy-source-range", f"bytes=0-{path.stat().st_size - 1}")
            first, last = map(int, re.findall(r"-?\d+", span.replace("-", " ", 1)))
            with path.open("rb") as file:
                file.seek(first)
                data, reply = file.read(last + 1 - first), "<{0}><ETag>copy</ETag></{0}>"
        elif self.is_damaged():
            return self.fail(400, "BadDigest")
        if "uploadId" not in self.query:
            self.reply(200, reply.format("CopyObjectResult"), {"ETag": self.write([data])})
        elif (parts := self.server.uploads.get(self.query["uploadId"])) is None:
            self.fail(404, "NoSuchUpload")
        else:
            parts[int(self.query["partNumber"])] = data
            self.reply(200, reply.format("CopyPartResult"), {"ETag": '"part"'})

    def write(self, parts):
        """Make the object, and give its ETag."""
        (path := self.server.root / self.key).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(parts)
        return etag(path)

    def post(self):
        """Begin or complete a multipart upload. Like Cloudflare's R2, it insists on equal parts."""
        if "uploads" in self.query:
            self.server.uploads[name := uuid.uuid4().hex] = {}
            return self.reply(200, BEGUN.format(name))
        if (received := self.server.uploads.get(self.query["uploadId"])) is None:
            return self.fail(404, "NoSuchUpload")
        parts = [received[int(number)] for number in re.findall(rb"<PartNumber>(\d+)<", self.body)]
        if any(len(part) != len(parts[0]) for part in parts[:-1]) or len(parts[-1]) > len(parts[0]):
            return self.fail(400, "InvalidPart")
        del self.server.uploads[self.query["uploadId"]]
        self.reply(
            200, f"<CompleteMultipartUploadResult><ETag>{self.write(parts)}</ETag></CompleteMultipartUploadResult>"
        )

    def delete(self):
        if "uploadId" in self.query:
            self.server.uploads.pop(self.query["uploadId"], None)
        else:
            (self.server.root / self.key).unlink(missing_ok=True)
        self.reply(204)

    def do_CONNECT(self):
        """As a proxy, for other endpoints on loopback."""
        self.server.log.append(Seen("", self.path, self.headers, False))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.start(200, {})
            other, self.close_connection = {far: self.connection, self.connection: far}, True
            while data := (ready := select.select(other, [], [])[0][0]).recv(STEP):
                other[ready].sendall(data)

    def start(self, status, headers):
        self.answered = True
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body="", headers=None):
        self.start(status, {"Content-Length": len(body.encode()), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def fail(self, status, code, headers=None):
        """S3 quotes the request in its errors, signature and all."""
        quoted = escape(f"{self.path} {self.headers}")
        self.reply(status, f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>", headers)

    def stall(self):
        self.answered = self.close_connection = True
        self.server.stopping.wait()

    def hang_up(self):
        self.answered = self.close_connection = True

    def serve(self, key=None, cut_after=None, ranges=True, conditions=True, shift=0, headers=None):
        path = self.server.root / (key or self.key)
        if not path.is_file():
            return self.fail(404, "NoSuchKey")
        size, tag = path.stat().st_size, etag(path)
        if conditions and self.headers.get("If-Match", tag) != tag:
            return self.fail(412, "PreconditionFailed")
        about = {"ETag": tag, "Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)}
        start, stop = 0, size
        if wanted := ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]) + shift, min(size, int(wanted[2] or size) + 1)
            if start >= size:
                return self.fail(416, "InvalidRange")
            about["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.start(206 if wanted else 200, {**about, "Content-Length": stop - start, **(headers or {})})
        if cut_after is not None and cut_after < stop - start:
            stop, self.close_connection = start + cut_after, True
        if self.command == "GET":
            self.send_range(path, start, stop)

    def send_range(self, path, start, stop):
        began = time.monotonic()
        with path.open("rb") as file:
            for offset in range(start, stop, STEP):
                count = min(STEP, stop - offset)
                self.keep_rate(began, offset + count - start)
                self.seen.sent += count  # first, so that it is counted by the time that the client has it
                self.connection.sendfile(file, offset, count)

    def list(self):
        prefix, first = self.query.get("prefix", ""), int(self.query.get("continuation-token", 0))
        folder = self.server.root / self.key / prefix.rpartition("/")[0]
        named = {path.relative_to(self.server.root / self.key).as_posix(): path for path in folder.glob("*")}
        items = [
            (FOLDER if path.is_dir() else FILE).format(escape(key), path.stat().st_size, etag(path))
            for key, path in sorted(named.items())
            if key.startswith(prefix)
        ]
        last = first + self.server.page
        more = f"<NextContinuationToken>{last}</NextContinuationToken>" if last < len(items) else ""
        cut = f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>"
        self.reply(200, f"<ListBucketResult>{cut}{more}{''.join(items[first:last])}</ListBucketResult>")

    def log_message(self, *_):
        pass


class Seen:
    def __init__(self, key, target, headers, is_listing):
        self.key, self.target, self.headers, self.is_listing = key, target, headers, is_listing
        self.sent = self.received = 0


class Endpoint(ThreadingHTTPServer):
    """`latency` is the seconds before each reply, and `rate` the bytes a second of each connection."""

    request_queue_size = 512

    def __init__(self, root, latency=0, rate=None, certs=None, port=0):
        super().__init__(("127.0.0.1", port), Exchange)
        self.latency, self.rate = latency, rate
        self.url = f"{'https' if certs else 'http'}://127.0.0.1:{self.server_port}"
        self.reset(root)
        self.stopping = threading.Event()
        if certs:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(Path(certs) / "public.crt", Path(certs) / "private.key")
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def reset(self, root):
        self.root, self.page, self.log, self.connections = Path(root), 1000, [], []
        self.uploads = {}  # the parts of each unfinished multipart upload, by number
        self.then()

    @property
    def totals(self):
        """The requests, and the bytes of files sent."""
        return len(self.log), sum(seen.sent for seen in self.log)

    @property
    def received(self):
        """The bytes of files that clients have sent."""
        return sum(seen.received for seen in self.log)

    def then(self, *answers):
        """Give the next requests these answers, one each, and serve those after them."""
        pending = iter(answers)
        self.intercept = lambda exchange: next(pending, lambda _: None)(exchange)

    def drop_connections(self):
        for connection in self.connections:
            if connection.fileno() >= 0:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients hang up
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.drop_connections()
        self.server_close()


class Hub:
    """The part of the Hugging Face Hub that readers use, as an `intercept`. The repository is org/model, each
    commit is a folder of the root, and files redirect to `files`, an endpoint with the same root."""

    def __init__(self, files, branches):
        self.files, self.branches = files, branches
        self.signature = "first-signature"

    def __call__(self, exchange):
        root = exchange.server.root
        if match := re.fullmatch(r"api/models/org/model/revision/(.+)", exchange.key):
            commit = self.branches.get(match[1], match[1])
            if not (root / commit).is_dir():
                return exchange.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
            exchange.reply(200, json.dumps({"id": "org/model", "sha": commit}))
        elif match := re.fullmatch(r"api/models/org/model/tree/(\w+)/?(.*)", exchange.key):
            if not (folder := root / match[1] / match[2]).is_dir():
                return exchange.reply(404, "", {"X-Error-Code": "EntryNotFound"})
            items = [
                {"type": "directory" if path.is_dir() else "file", "oid": "0", "size": path.stat().st_size}
                | {"path": path.relative_to(root / match[1]).as_posix()}
                for path in folder.iterdir()
            ]
            exchange.reply(200, json.dumps(items))
        elif "/resolve/" in exchange.key and "xet-fileinfo" in exchange.headers.get("Accept", ""):
            exchange.reply(200, "{}")  # a description of the file, which does not say where its bytes are
        elif match := re.fullmatch(r"org/model/resolve/(.+)", exchange.key):
            exchange.reply(302, "", {"Location": f"{self.files.url}/{quote(match[1])}?Signature={self.signature}"})
        else:
            exchange.reply(401, "", {"X-Error-Code": "RepoNotFound"})
