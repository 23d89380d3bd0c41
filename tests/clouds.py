"""Azure and GCS on loopback: Microsoft's Azurite, and a stand-in for the API of Google Cloud Storage."""

import base64
import itertools
import json
import os
import re
import shutil
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.endpoint import Endpoint, Exchange
from tests.servers import free_port, listening

ACCOUNT, ACCOUNT_KEY = "lazyckpt", base64.b64encode(b"lazyckpt-test-key").decode()


def running_azurite(folder, port, *options):
    """Without a folder, it keeps the blobs in memory."""
    command = ["azurite-blob", "--silent", "--disableTelemetry", "--skipApiVersionCheck"]
    command += ["--location", str(folder)] if folder else ["--inMemoryPersistence"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), *options]
    return listening(command, port, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"})


def connection_string(endpoint, secret=f"AccountKey={ACCOUNT_KEY}"):
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};{secret};BlobEndpoint={endpoint}/{ACCOUNT};"


def set_environment(monkeypatch, prefixes, **settings):
    """All that a client needs, and nothing that could lead it to another host."""
    for name in [name for name in os.environ if name.startswith(prefixes) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@dataclass
class Store:
    """A new bucket or container. `write(key, data)`, `read(key)` and `keys()` go round lazyckpt."""

    url: str
    options: dict
    write: object
    read: object
    keys: object
    server: object

    def put(self, folder, key):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.write(f"{key}/{path.relative_to(folder).as_posix()}", path.read_bytes())


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed: npm install azurite, and put azurite-blob on PATH")
    with running_azurite(tmp_path_factory.mktemp("azurite"), port := free_port()):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def azure(azurite, monkeypatch):
    from azure.storage.blob import ContainerClient

    set_environment(monkeypatch, ("AZURE_",))
    options = {"connection_string": connection_string(azurite)}
    with ContainerClient.from_connection_string(options["connection_string"], name := uuid.uuid4().hex) as container:
        container.create_container()
        yield Store(
            f"az://{name}",
            options,
            lambda key, data: container.upload_blob(key, data, overwrite=True),
            lambda key: container.download_blob(key).readall(),
            lambda: sorted(container.list_blob_names()),
            container,
        )


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    # With its telemetry on, gcsfs looks for Google's metadata server whatever the credentials are.
    set_environment(monkeypatch, ("GOOGLE_", "GCSFS_", "STORAGE_"), GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
    with GcsServer(tmp_path) as server:
        yield Store(
            "gs://models",
            {"endpoint_url": server.url, "token": "anon"},
            server.write,
            lambda key: server.objects[key][1],
            lambda: sorted(server.objects),
            server,
        )


class GcsServer(Endpoint):
    """The bucket named models, which keeps its old generations.

    gcp-storage-emulator would not do: its downloads neither heed a generation nor name one.
    """

    def __init__(self, root):
        super().__init__(root)
        self.RequestHandlerClass = GcsExchange
        self.objects, self.history, self.marks = {}, {}, {}
        self.has_xml_api = True
        self.most_kept = None  # of the bytes of one request of a resumable upload
        self.names_generations = True
        self.writing = threading.Lock()
        self._numbers = itertools.count(1_700_000_000_000_000)

    def write(self, key, data, mark=None):
        self.marks[key] = mark
        generation = str(next(self._numbers))
        self.objects[key] = self.history[key, generation] = generation, bytes(data)
        return self.resource(key)

    def resource(self, key):
        generation, data = self.objects[key]
        return {"kind": "storage#object", "bucket": "models", "name": key, "generation": generation} | {
            "size": str(len(data)),
            "metadata": {"lazyckpt-upload": self.marks[key]} if self.marks[key] else {},
        }


class GcsExchange(Exchange):
    def answer(self, document, status=200):
        self.reply(status, json.dumps(document), {"Content-Type": "application/json"})

    def refuse(self, status, message):
        self.answer({"error": {"code": status, "message": message}}, status)

    def serve(self, cut_after=None):
        if self.key.startswith("models/"):
            return self.multipart() if self.server.has_xml_api else self.refuse(404, "Not Found")
        route = r"(/download|/upload)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?(?:/rewriteTo/b/models/o/([^/]+))?"
        service, bucket, key, target = (
            unquote(part or "") for part in re.fullmatch(route, urlsplit(self.path).path).groups()
        )
        server, generation = self.server, self.query.get("generation")
        found = server.history.get((key, generation)) if generation else server.objects.get(key)
        if bucket != "models":
            self.refuse(404, "The specified bucket does not exist.")
        elif service == "/upload":
            self.upload()
        elif not key:
            self.page()
        elif not found:
            self.refuse(404, f"No such object: models/{key}")
        elif self.command == "DELETE":
            del server.objects[key]
            self.reply(204)
        elif target and "rewriteToken" not in self.query:
            self.answer({"done": False, "rewriteToken": "a token", "totalBytesRewritten": 0, "objectSize": 1})
        elif target:
            self.answer(
                {"done": True, "resource": server.write(target, found[1]), "totalBytesRewritten": 1, "objectSize": 1}
            )
        elif self.query.get("alt") == "media":
            self.download(*found, cut_after)
        else:
            self.answer(server.resource(key))

    list = store = post = delete = serve

    def is_damaged(self, data=None):
        import google_crc32c

        digest = google_crc32c.value(bytes(data or self.body)).to_bytes(4)
        return self.headers["X-Goog-Hash"] != f"crc32c={base64.b64encode(digest).decode()}"

    def multipart(self):
        """The XML API's uploads are those of S3."""
        if self.command == "DELETE":
            return Exchange.delete(self)
        if "uploads" in self.query:
            self.server.marks["next", self.key] = self.headers["X-Goog-Meta-Lazyckpt-Upload"]
        return Exchange.post(self) if self.command == "POST" else Exchange.store(self)

    def write(self, parts):
        self.server.write(self.key.removeprefix("models/"), b"".join(parts), self.server.marks["next", self.key])

    def download(self, generation, data, cut_after):
        named = self.server.names_generations
        if named and self.query.get("ifGenerationMatch", generation) != generation:
            return self.refuse(412, "At least one of the pre-conditions you specified did not hold.")
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if start >= len(data):
            return self.refuse(416, "The requested range cannot be satisfied.")
        part = data[start : last + 1]
        extent = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        about = {"Content-Range": extent, "x-goog-generation": generation if named else None}
        self.start(206, {"Content-Length": len(part), **about})
        self.close_connection = cut_after is not None
        self.wfile.write(part[:cut_after])

    def page(self):
        prefix, first = self.query.get("prefix", ""), int(self.query.get("pageToken", 0))
        keys = {key for key in list(self.server.objects) if key.startswith(prefix)}
        folders = {prefix + key[len(prefix) :].partition("/")[0] + "/" for key in keys if "/" in key[len(prefix) :]}
        if "delimiter" not in self.query:
            folders = set()
        names = sorted(folders | {key for key in keys if not key.startswith(tuple(folders))})
        shown = names[first : (last := first + self.server.page)]
        fields = {
            "items": [self.server.resource(name) for name in shown if name not in folders],
            "prefixes": [name for name in shown if name in folders],
            "nextPageToken": last < len(names) and str(last),
        }
        self.answer({name: value for name, value in fields.items() if value})

    def upload(self):
        server = self.server
        if self.query["uploadType"] == "media":
            if "X-Goog-Hash" in self.headers and self.is_damaged():
                return self.refuse(400, "Provided CRC32C doesn't match calculated CRC32C.")
            with server.writing:
                generation = server.objects.get(self.query["name"], "0")[0]
                if self.query.get("ifGenerationMatch", generation) != generation:
                    return self.refuse(412, "At least one of the pre-conditions you specified did not hold.")
                return self.answer(server.write(self.query["name"], self.body))
        if not (session := self.query.get("upload_id")):
            server.uploads[session := uuid.uuid4().hex] = bytearray()
            return self.reply(200, "", {"Location": f"{server.url}{self.path}&upload_id={session}"})
        if self.command == "DELETE":
            del server.uploads[session]
            return self.reply(499)
        kept = server.uploads[session]
        start, last, total = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", self.headers["Content-Range"]).groups()
        is_ragged = total == "*" and len(self.body) % (256 << 10)
        if int(start) > len(kept) or int(last) + 1 - int(start) != len(self.body) or is_ragged:
            return self.refuse(400, "Invalid request.")
        kept += self.body[len(kept) - int(start) :][: server.most_kept]
        if total == str(len(kept)):
            if self.is_damaged(kept):
                return self.refuse(400, "Provided CRC32C doesn't match calculated CRC32C.")
            return self.answer(server.write(self.query["name"], kept))
        self.reply(308, "", {"Range": f"bytes=0-{len(kept) - 1}"})
