"""GCS and Azure: what reads cost, credentials, faults and saves. `test_contract.py` has what all sources promise."""

import datetime
import threading
import time

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from fsspec.implementations.dirfs import DirFileSystem

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.remote.http.rest import RestBackend
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of
from tests import clouds
from tests.reference import assert_all_same
from tests.servers import free_port, write_certificates

PART = 256 << 10


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(tuning, "first_retry_pause", 0.001)
    monkeypatch.setattr(tuning, "upload_part", PART)


@pytest.fixture(params=["gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


def tensors_of(seed, count=4, size=80_000):
    return {f"w{n}": torch.full((size,), float(seed)) + torch.arange(size) * n for n in range(count)}


def put(store, key="m.safetensors", seed=0):
    store.write(key, safetensors.torch.save(tensors := tensors_of(seed)))
    return tensors


def load(store, key="m.safetensors", **options):
    with lazyckpt.open(f"{store.url}/{key}", storage_options=store.options | options) as checkpoint:
        return checkpoint.load("torch")


def save(store, tensors, key="m.safetensors", **options):
    return lazyckpt.save(tensors, f"{store.url}/{key}", storage_options=store.options, **options)


@pytest.mark.parametrize("extension", ["pt", "safetensors"])
def test_requests_are_those_of_s3(store, endpoint, folder, extension):
    models = {
        "many": {f"layers.{n // 250}.experts.{n % 250}.weight": torch.randn(8, 8) for n in range(2500)},
        "dense": {f"layers.{n}.{part}": torch.randn(100, 200) for n in range(22) for part in "qkv"},
    }
    for name, tensors in models.items():
        path = folder / f"{name}.{extension}"
        (torch.save if extension == "pt" else safetensors.torch.save_file)(tensors, path)
        store.write(path.name, path.read_bytes())

    def requests(root, options):
        with lazyckpt.open(f"{root}/many.{extension}", storage_options=options) as many:
            assert len([tensor.shape for tensor in many.values()]) == 2500
        with lazyckpt.open(f"{root}/dense.{extension}", storage_options=options) as dense:
            layers = dense.select("layers.{8..11}.*")
            assert_all_same(layers.load("torch"), {name: models["dense"][name] for name in layers})
        return many.stats.requests, dense.stats.requests

    assert (ours := requests(store.url, store.options)) == requests("s3://models", {})
    if isinstance(store.server, clouds.GcsServer):
        assert len(store.server.log) == sum(ours)


def test_reads_go_side_by_side_and_each_names_its_generation(gcs):
    gcs.write("m.safetensors", safetensors.torch.save(tensors := tensors_of(0, count=8)))
    checkpoint = lazyckpt.open(f"{gcs.url}/m.safetensors", storage_options=gcs.options)
    together = threading.Barrier(3, timeout=30)
    gcs.server.intercept = lambda _: together.wait()
    names = ["w2", "w4", "w6"]
    assert_all_same(checkpoint.select(*names).load("torch"), {name: tensors[name] for name in names})
    generation = gcs.server.objects["m.safetensors"][0]
    assert [f"ifGenerationMatch={generation}" in seen.target for seen in gcs.server.log[1:]] == [True] * 3


def test_a_removed_file_is_an_error_and_a_new_one_is_found(store):
    put(store, "run/m.safetensors")
    checkpoint = lazyckpt.open(f"{store.url}/run/", storage_options=store.options)
    checkpoint["w0"].numpy()
    location_of(f"{store.url}/run/m.safetensors", OpenState(storage_options=store.options)).remove()
    with pytest.raises(lazyckpt.SourceChangedError, match="m.safetensors"):
        checkpoint["w3"].numpy()
    new = put(store, "run/new.safetensors", 1)
    assert_all_same(load(store, "run/new.safetensors"), new)


def test_a_missing_bucket_is_named(store):
    with pytest.raises(FileNotFoundError, match="No such (bucket|container)"):
        lazyckpt.open(f"{store.url}-absent/m.pt", storage_options=store.options)


def test_the_cache_knows_a_file_by_its_version(store, tmp_path):
    for seed in (0, 1):
        tensors = put(store, seed=seed)
        for _ in range(2):
            url = f"{store.url}/m.safetensors"
            with lazyckpt.open(url, storage_options=store.options, cache=tmp_path / "cache") as checkpoint:
                assert_all_same(checkpoint.load("torch"), tensors)
        assert checkpoint.stats.bytes_read == 1


@pytest.mark.parametrize("key", ["a b/é+[1]%41#?.safetensors", "small.safetensors"])
def test_a_save_overwrites(store, key):
    for seed in (0, 1):
        tensors = tensors_of(seed, size=5 if "small" in key else 80_000)
        assert save(store, tensors, key) == [f"{store.url}/{key}"]
        assert_all_same(dict(sorted(safetensors.torch.load(store.read(key)).items())), tensors)
    assert store.keys() == [key]
    with pytest.raises(FileExistsError):
        save(store, tensors, key, overwrite=False)


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, 3 * PART])
def test_a_file_of_any_size_is_written(store, size):
    data = np.random.default_rng(0).bytes(size)
    location_of(store.url, OpenState(storage_options=store.options, is_saving=True)).put("file", data)
    assert store.read("file") == data


def test_shards_replace_shards_even_those_that_are_being_read(store):
    save(store, old := tensors_of(0), "run/", max_shard_size="400KB")
    keys = store.keys()
    with lazyckpt.open(f"{store.url}/run", storage_options=store.options) as checkpoint:
        doubled = {name: lazyckpt.defer(lambda array: array * 2, checkpoint[name]) for name in checkpoint}
        save(store, doubled, "run/", max_shard_size="400KB")
    assert_all_same(load(store, "run"), {name: tensor * 2 for name, tensor in old.items()})
    assert store.keys() == keys
    assert len(keys) == 5


def test_a_save_that_fails_midway_loses_nothing(store, monkeypatch):
    old, real, sent = put(store), RestBackend.ask, []

    def ask(backend, path, method, url, headers=None, body=(), also=0):
        if sum(map(len, body)) == PART and sent.append(url) is None and len(sent) > 2:
            raise ConnectionError
        return real(backend, path, method, url, headers or {}, body, also)

    monkeypatch.setattr(RestBackend, "ask", ask)
    for key in ("m.safetensors", "new.safetensors"):
        sent.clear()
        with pytest.raises(ConnectionError):
            save(store, tensors_of(1), key)
    assert_all_same(load(store), old)
    assert store.keys() == ["m.safetensors"]
    assert not getattr(store.server, "uploads", None)


def test_a_save_bears_the_loss_of_any_reply(store, monkeypatch):
    real, seen = RestBackend.ask, set()

    def ask(backend, path, method, url, headers=None, body=(), also=0):
        answer = real(backend, path, method, url, headers or {}, body, also)
        if (request := (method, url, str(headers))) not in seen:
            seen.add(request)
            raise retry.TransientError("the server hung up")
        return answer

    monkeypatch.setattr(RestBackend, "ask", ask)
    for seed in (0, 1):
        save(store, tensors := tensors_of(seed), "run/", max_shard_size="700KB")
    assert_all_same(load(store, "run/"), tensors)
    assert len(store.keys()) == 3


def test_two_writers_of_one_file_do_not_mix(store):
    file = location_of(f"{store.url}/m.bin", OpenState(storage_options=store.options, is_saving=True))
    try:
        with file.create(0) as outer:
            outer.write(b"a" * 8 * PART)
            with file.create(0) as inner:
                inner.write(b"b" * 8 * PART)
        expected = b"a"
    except OSError:  # Azure drops the blocks that wait when another list is put
        expected = b"b"
    assert store.read("m.bin") == expected * 8 * PART


def test_folders_are_written_and_removed(store):
    store.write("m.zarr-notes", b"keep")
    save(store, tensors := tensors_of(0, size=10), "m.zarr")
    assert_all_same(load(store, "m.zarr"), tensors)
    location_of(f"{store.url}/m.zarr", OpenState(storage_options=store.options)).remove_folder()
    assert store.keys() == ["m.zarr-notes"]


def test_gcs_faults_are_waited_out(gcs):
    tensors = put(gcs)
    gcs.server.then(lambda x: x.refuse(429, "slow"), lambda x: None, lambda x: x.serve(cut_after=1000))
    assert_all_same(load(gcs), tensors)
    gcs.server.most_kept, gcs.server.has_xml_api = PART // 3, False
    gcs.server.then(*[lambda x: None, lambda x: x.refuse(503, "busy")] * 3)
    big = location_of(f"{gcs.url}/big.bin", OpenState(storage_options=gcs.options, is_saving=True))
    with big.create(0) as output:
        output.write(data := np.random.default_rng(0).bytes(PART - 5))
        output.write(data)
    assert gcs.read("big.bin") == data * 2


def test_gcs_listings_come_in_pages(gcs):
    gcs.server.page = 2
    gcs.write("run/", b"")  # as the console marks a folder
    save(gcs, tensors := tensors_of(0), "run/", max_shard_size="400KB")
    assert_all_same(load(gcs, "run"), tensors)


@pytest.mark.parametrize("mark", ["#", "?generation="])
def test_an_old_generation_is_read(gcs, mark):
    old, generation = put(gcs), gcs.server.objects["m.safetensors"][0]
    put(gcs, seed=1)
    assert_all_same(load(gcs, f"m.safetensors{mark}{generation}"), old)
    with pytest.raises(ValueError, match="cannot be written"):
        save(gcs, old, f"m.safetensors{mark}{generation}")


def test_an_emulator_that_ignores_generations_mixes_no_versions(gcs):
    gcs.server.names_generations = False
    tensors = put(gcs)
    checkpoint = lazyckpt.open(f"{gcs.url}/m.safetensors", storage_options=gcs.options)
    assert_all_same(checkpoint.load("torch"), tensors)
    put(gcs, seed=1)
    with pytest.raises(lazyckpt.SourceChangedError):
        checkpoint.load()


def test_gcs_tokens_are_sent_and_renewed(gcs):
    from google.auth.credentials import Credentials

    class Expiring(Credentials):
        serial = 0

        def refresh(self, request):
            self.serial += 1
            self.token, self.expiry = f"secret{self.serial}", None

    tensors, credentials = put(gcs), Expiring()
    gcs.server.intercept = lambda x: "Authorization" in x.headers or x.refuse(401, "Anonymous caller")
    options = gcs.options | {"token": credentials, "requester_pays": "payer"}
    checkpoint = lazyckpt.open(f"{gcs.url}/m.safetensors", storage_options=options)
    credentials.expiry = datetime.datetime(2000, 1, 1)
    assert_all_same(checkpoint.load("torch"), tensors)
    assert [seen.headers["Authorization"] for seen in gcs.server.log] == ["Bearer secret1", "Bearer secret2"]
    assert all("userProject=payer" in seen.target for seen in gcs.server.log)
    with pytest.raises(PermissionError, match="HTTP 401"):
        load(gcs, anon=True, token=credentials)


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [(403, "Caller has no access", "gcloud auth"), (400, "Bucket is a requester pays bucket", "requester_pays")],
)
def test_gcs_refuses_access(gcs, status, message, advice):
    tensors = put(gcs)
    checkpoint = lazyckpt.open(f"{gcs.url}/m.safetensors", storage_options=gcs.options)
    gcs.server.intercept = lambda x: x.refuse(status, message)
    for work in (checkpoint.load, lambda: load(gcs), lambda: load(gcs, "run/"), lambda: save(gcs, tensors)):
        with pytest.raises(PermissionError, match=advice):
            work()


def test_gcs_does_not_unzip_a_range(gcs):
    gcs.server.intercept = lambda x: x.reply(200, "all of it", {"x-goog-stored-content-encoding": "gzip"} | about)
    about = {"x-goog-generation": "1"}
    with pytest.raises(lazyckpt.CheckpointError, match="Content-Encoding"):
        load(gcs)


def signature(azure, permission):
    from azure.storage.blob import generate_container_sas

    until = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    name = azure.server.container_name
    return generate_container_sas(clouds.ACCOUNT, name, clouds.ACCOUNT_KEY, permission=permission, expiry=until)


@pytest.mark.parametrize("secret", ["AccountKey=d3Jvbmc=", "SharedAccessSignature=sv=2021-12-02&sig=d3Jvbmc"])
def test_azure_refuses_access(azure, azurite, secret):
    tensors = put(azure)
    azure.options["connection_string"] = clouds.connection_string(azurite, secret)
    for work in (lambda: load(azure), lambda: load(azure, "run/"), lambda: save(azure, tensors)):
        with pytest.raises(PermissionError, match="AZURE_STORAGE_CONNECTION_STRING") as caught:
            work()
        assert "d3Jvbmc" not in str(caught.value)


def test_azure_without_an_account_says_what_to_set(azure):
    with pytest.raises(PermissionError, match="account_name"):
        lazyckpt.open(f"{azure.url}/m.pt", storage_options={"anon": True})


def test_a_shared_access_signature_gives_what_it_permits(azure, azurite):
    def use(permission):
        secret = f"SharedAccessSignature={signature(azure, permission)}"
        azure.options["connection_string"] = clouds.connection_string(azurite, secret)

    use("rwdl")
    for seed in (0, 1):
        save(azure, tensors := tensors_of(seed), "run/", max_shard_size="700KB")
    use("r")
    assert_all_same(load(azure, "run/model.safetensors.index.json"), tensors)
    use("rl")
    with pytest.raises(PermissionError):
        save(azure, tensors)


@pytest.mark.slow
def test_azure_tokens_over_tls(azurite, tmp_path, monkeypatch):
    import jwt
    from azure.core.credentials import AccessToken

    class Login:
        asked = 0

        async def get_token(self, scope, **options):
            self.asked += 1
            now = int(time.time())
            claims = {"aud": scope.removesuffix("/.default"), "iss": "https://sts.windows.net/tenant/"}
            return AccessToken(jwt.encode(claims | {"iat": now, "nbf": now - 9, "exp": now + 900}, "k" * 32), now + 900)

        async def close(self):
            pass

    from azure.storage.blob import ContainerClient

    clouds.set_environment(monkeypatch, ("AZURE_",), SSL_CERT_FILE=(bundle := write_certificates(tmp_path)))
    tls = ["--oauth", "basic", "--cert", str(tmp_path / "public.crt"), "--key", str(tmp_path / "private.key")]
    with clouds.running_azurite(tmp_path, port := free_port(), *tls):
        host = f"127.0.0.1:{port}/{clouds.ACCOUNT}"
        key = {"account_name": clouds.ACCOUNT, "account_key": clouds.ACCOUNT_KEY}
        ContainerClient(f"https://{host}", "models", key, connection_verify=bundle).create_container()
        options = {"account_host": host, "credential": (login := Login())}
        url = f"abfss://models@{clouds.ACCOUNT}.dfs.core.windows.net/run/m.safetensors"
        monkeypatch.setattr(tuning, "upload_part", 8 << 20)
        tensors = tensors_of(0, size=1_000_000)
        assert lazyckpt.save(tensors, url, storage_options=options) == [url]
        assert_all_same(lazyckpt.open(url, storage_options=options).load("torch"), tensors)
    assert login.asked == 2  # once for all our own requests, and once for the library's


@pytest.mark.parametrize("root", ["abfs://{0}@{1}.dfs.core.windows.net", "abfs://{1}.blob.core.windows.net/{0}"])
def test_a_data_lake_folder_is_not_an_empty_file(azure, root):
    azure.server.upload_blob("v1.0", b"", metadata={"hdi_isfolder": "true"})
    tensors = put(azure, "v1.0/model.safetensors")
    azure.url = root.format(azure.server.container_name, clouds.ACCOUNT)
    assert_all_same(load(azure, "v1.0"), tensors)
    location_of(f"{azure.url}/v1.0", OpenState(storage_options=azure.options)).remove_folder()
    assert azure.keys() == []


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_azure_listings_in_pages_and_copies_that_take_time(endpoint, monkeypatch, ending):
    """Azurite gives neither."""
    clouds.set_environment(monkeypatch, ("AZURE_",))
    options = {"connection_string": clouds.connection_string(endpoint.url)}
    folder = location_of("az://models", OpenState(storage_options=options, is_saving=True))
    page = (
        "<EnumerationResults><Blobs><Blob><Name>{}</Name><Properties><BlobType>BlockBlob</BlobType></Properties>"
        "</Blob></Blobs><NextMarker>{}</NextMarker></EnumerationResults>"
    )
    pages, xml = (page.format("a", "next"), page.format("b", "")), {"Content-Type": "application/xml"}
    endpoint.then(*[lambda x, text=text: x.reply(200, text, xml) for text in pages])
    assert folder.scan() == {"a": False, "b": False}
    assert "marker=next" in endpoint.log[1].target
    states = ("pending", "pending", ending)
    answers = zip((202, 200, 200), ({"x-ms-copy-status": state} for state in states), strict=True)
    endpoint.then(*[lambda x, status=status, about=about: x.reply(status, "", about) for status, about in answers])
    if ending == "success":
        folder.child("a").copy_to(folder.child("c"))
    else:
        with pytest.raises(OSError, match="did not finish"):
            folder.child("a").copy_to(folder.child("c"))
    assert len(endpoint.log) == 5


def test_an_old_version_of_a_blob_is_asked_for(endpoint, folder, monkeypatch):
    """Azurite keeps no versions."""
    clouds.set_environment(monkeypatch, ("AZURE_",))
    safetensors.torch.save_file(tensors := tensors_of(0, size=5), folder / "m.safetensors")
    endpoint.intercept = lambda x: x.serve(x.key.removeprefix(f"{clouds.ACCOUNT}/"))
    options = {"connection_string": clouds.connection_string(endpoint.url)}
    with lazyckpt.open("az://models/m.safetensors?versionid=2026-01-02T03:04:05Z", storage_options=options) as old:
        assert_all_same(old.load("torch"), tensors)
    assert {seen.target.partition("?")[2] for seen in endpoint.log} == {"versionid=2026-01-02T03%3A04%3A05Z"}


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_another_filesystem_is_asked_past_its_listing_cache(azure, is_wrapped):
    """adlfs answers `info` from the listing of the parent, which `invalidate_cache` of the file leaves."""
    import adlfs

    class Other(adlfs.AzureBlobFileSystem):
        protocol = "other"

        @classmethod
        def _strip_protocol(cls, path):  # older releases of adlfs strip only their own
            return super()._strip_protocol(path.removeprefix("other://"))

    class Wrapped(DirFileSystem):
        protocol = "other"

        def __init__(self, **options):
            super().__init__("/", adlfs.AzureBlobFileSystem(**options))

        def _join(self, path):
            return path

        _relpath = _join

    fsspec.register_implementation("other", Wrapped if is_wrapped else Other, clobber=True)
    tensors, fs = put(azure, "run/m.safetensors"), fsspec.filesystem("other", **azure.options)
    container = azure.url.removeprefix("az://")
    checkpoint = lazyckpt.open(f"other://{container}/run/m.safetensors", storage_options=azure.options)
    assert_all_same(checkpoint.load("torch"), tensors)
    fs.ls(f"{container}/run")
    put(azure, "run/m.safetensors", 1)
    with pytest.raises(lazyckpt.SourceChangedError):
        checkpoint.load()
    fs.ls(f"{container}/run")
    new = put(azure, "run/new.safetensors", 2)
    with lazyckpt.open(f"other://{container}/run/new.safetensors", storage_options=azure.options) as checkpoint:
        assert_all_same(checkpoint.load("torch"), new)
