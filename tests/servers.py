"""Running a server on loopback. That for S3 is MinIO where it is installed, else moto."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

KEY, SECRET = "lazyckpt-test", "lazyckpt-test-secret"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_s3(folder, certs=None):
    """Gives the endpoint. `certs` is a folder with public.crt and private.key, and needs MinIO."""
    port = free_port()
    if shutil.which("minio"):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", str(certs or Path(folder) / "certs"), str(Path(folder) / "data")]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
    with listening(command, port, {f"MINIO_{name}": value for name, value in settings.items()}):
        yield f"{'https' if certs else 'http'}://127.0.0.1:{port}"


@contextlib.contextmanager
def listening(command, port, settings):
    """Runs a server for the length of the block, which starts once its port answers."""
    env = os.environ | settings
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.1)
            yield
        finally:
            server.kill()


def aws_environment(endpoint):
    """All that a client needs, and nothing that could lead it to another host."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1,localhost",
    }


@dataclass
class Bucket:
    endpoint: str
    url: str
    fs: object

    def put(self, path, key=None):
        """Upload a file or folder, and give its URL."""
        url = f"{self.url}/{key or Path(path).name}"
        self.fs.put(str(path), url, recursive=Path(path).is_dir())
        return url


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


def aim_at(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint).items():
        monkeypatch.setenv(name, value)


def write_certificates(folder):
    """A certificate for loopback as MinIO wants it. Gives the path of the authority's."""
    import trustme

    authority, folder = trustme.CA(), Path(folder)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "public.crt")
    issued.private_key_pem.write_to_path(folder / "private.key")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return str(folder / "authority.pem")


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket, with the environment set to reach it."""
    aim_at(s3_server, monkeypatch)
    yield from new_bucket(s3_server)


@pytest.fixture(scope="session")
def s3_tls_server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not installed")
    bundle = write_certificates(certs := tmp_path_factory.mktemp("certs"))
    with running_s3(tmp_path_factory.mktemp("s3"), certs) as endpoint:
        yield endpoint, bundle


@pytest.fixture
def s3_tls(s3_tls_server, monkeypatch):
    """The same, on MinIO over TLS."""
    endpoint, bundle = s3_tls_server
    aim_at(endpoint, monkeypatch)
    monkeypatch.setenv("AWS_CA_BUNDLE", bundle)
    yield from new_bucket(endpoint)


def new_bucket(endpoint):
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
    fs, name = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False), uuid.uuid4().hex
    fs.mkdir(name)
    yield Bucket(endpoint, f"s3://{name}", fs)
    s3fs.S3FileSystem.clear_instance_cache()
