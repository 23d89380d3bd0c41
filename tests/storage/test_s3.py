"""S3 as botocore knows it: kinds of bucket, regions, and errors that pass or need advice."""

import logging
import os
from urllib.parse import parse_qsl, urlsplit

import pytest

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._storage.remote.s3.session import session_for
from tests.reference import assert_all_same
from tests.save.interrupt import weights as numbered
from tests.storage.test_access import URL, said

TENSORS = numbered(0)
PASSING = ["BadDigest", "XAmzContentSHA256Mismatch", "ThrottlingException", "KMS.ThrottlingException"]
SESSION = """<CreateSessionResult><Credentials><AccessKeyId>SESSIONKEY</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
<SessionToken>bucket-token</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def is_direct(seen):
    return "X-Amz-Signature" in seen.target


def test_a_directory_bucket_is_signed_with_its_session(endpoint, folder):
    def insist(exchange):
        if "session" in exchange.query:
            exchange.reply(200, SESSION)
        elif not all(word in said(exchange.seen) for word in ("SESSIONKEY", "s3express", "bucket-token")):
            exchange.fail(403, "AccessDenied")

    endpoint.intercept = insist
    folder.with_name(bucket := "models--use1-az4--x-s3").mkdir()
    lazyckpt.save(TENSORS, f"s3://{bucket}/out/", max_shard_size=800)
    assert_all_same(lazyckpt.open(f"s3://{bucket}/out").load(), TENSORS)
    assert is_direct(endpoint.log[-1])


@pytest.mark.parametrize(
    ("bucket", "host", "scope"),
    [
        ("models", "models.s3.", "/us-east-1/s3/"),
        ("arn:aws:s3:eu-west-1:123456789012:accesspoint/lab", "lab-123456789012.s3-accesspoint.", "/eu-west-1/s3/"),
        ("arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap", "mfzwi23gnjvgw.mrap.accesspoint.", None),
    ],
)
def test_urls_are_signed_as_the_kind_of_bucket_needs(endpoint, monkeypatch, bucket, host, scope):
    """Signing sends no request."""
    if scope is None:
        pytest.importorskip("awscrt")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    url = urlsplit(session_for({}, None, None).sign({"Bucket": bucket, "Key": "a.pt"}))
    query = dict(parse_qsl(url.query))
    assert url.hostname.startswith(host)
    assert query["X-Amz-Algorithm"] == ("AWS4-HMAC-SHA256" if scope else "AWS4-ECDSA-P256-SHA256")
    assert (scope or "/s3/") in query["X-Amz-Credential"]


@pytest.mark.parametrize("code", PASSING)
def test_a_passing_400_is_retried_the_same_way(endpoint, weights, folder, code):
    failures = [lambda exchange: exchange.fail(400, code)] * 3
    endpoint.then(*failures)
    assert_all_same(lazyckpt.open(URL).load(), weights)
    assert all(map(is_direct, endpoint.log))
    pending = iter(failures)
    endpoint.intercept = lambda exchange: exchange.command == "PUT" and next(pending, lambda _: None)(exchange)
    lazyckpt.save(TENSORS, "s3://models/a.pt")
    assert_all_same(lazyckpt.open(folder / "a.pt").load(), TENSORS)


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "NeverHeardOf")])
def test_the_slow_path_is_left_again(endpoint, weights, monkeypatch, caplog, status, code):
    caplog.set_level(logging.DEBUG, "lazyckpt")
    monkeypatch.setattr(tuning, "presigned_retry_after", 0)
    endpoint.then(*[lambda exchange: exchange.fail(status, code)] * 2)
    assert_all_same(lazyckpt.open(URL).load(), weights)
    assert "through s3fs for a while" in caplog.text
    assert [is_direct(seen) for seen in endpoint.log].count(False) == 1 and is_direct(endpoint.log[-1])


@pytest.mark.parametrize("options", [{}, {"requester_pays": True}])
@pytest.mark.parametrize("code", ["KMS.DisabledException", "InvalidMD5"])
def test_an_error_shows_its_code(endpoint, options, code):
    endpoint.intercept = lambda exchange: exchange.fail(400, code)
    with pytest.raises(OSError, match=f"HTTP 400 {code}"):
        lazyckpt.open(URL, storage_options=options)


@pytest.mark.parametrize("status", [200, 400])
def test_a_region_that_only_head_bucket_names(endpoint, folder, status):
    def insist(exchange):
        if (exchange.command, exchange.key) == ("HEAD", "models"):
            exchange.reply(status, "", {"x-amz-bucket-region": "ap-east-1"})
        elif "ap-east-1" not in said(exchange.seen):
            exchange.fail(400, "IllegalLocationConstraintException")

    endpoint.intercept = insist
    lazyckpt.save(TENSORS, "s3://models/a.pt")
    for url in ("s3://models/a.pt", "s3://models/"):
        assert_all_same(lazyckpt.open(url).load(), TENSORS)
        assert is_direct(endpoint.log[-1])


def test_shards_under_a_customers_key_are_overwritten(endpoint, folder):
    copies = []

    def copy(exchange):
        if source := exchange.headers.get("x-amz-copy-source"):
            key = exchange.headers.get("x-amz-copy-source-server-side-encryption-customer-key")
            if key != exchange.headers["x-amz-server-side-encryption-customer-key"]:
                return exchange.fail(400, "InvalidRequest")
            copies.append((endpoint.root / exchange.key).write_bytes((endpoint.root / source).read_bytes()))
            exchange.reply(200, '<CopyObjectResult><ETag>"copy"</ETag></CopyObjectResult>')

    endpoint.intercept = copy
    options = {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}}
    for tensors in (TENSORS, numbered(1)):
        lazyckpt.save(tensors, "s3://models/out/", max_shard_size=800, storage_options=options)
    assert copies and len(os.listdir(folder / "out")) == len(copies) + 1
    assert_all_same(lazyckpt.open("s3://models/out", storage_options=options).load(), numbered(1))


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (501, "NotImplemented"),
        (400, "InvalidArgument"),
        (400, "XAmzContentSHA256Mismatch"),
        (403, "SignatureDoesNotMatch"),
    ],
)
def test_a_store_that_refuses_checksums(endpoint, folder, monkeypatch, status, code):
    endpoint.intercept = lambda exchange: "x-amz-checksum-crc" in said(exchange.seen) and exchange.fail(status, code)
    with pytest.raises(OSError, match=f"{code}.*AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        lazyckpt.save(TENSORS, "s3://models/a.pt")
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    lazyckpt.save(TENSORS, "s3://models/a.pt")
    assert_all_same(lazyckpt.open(folder / "a.pt").load(), TENSORS)


@pytest.mark.parametrize("options", [{}, {"requester_pays": True}])
def test_an_archived_object(endpoint, options):
    endpoint.intercept = lambda exchange: exchange.fail(403, "InvalidObjectState")
    with pytest.raises(OSError, match="last.pt: the object is archived; restore it") as caught:
        lazyckpt.open(URL, storage_options=options)
    assert "AWS_PROFILE" not in str(caught.value) and len(endpoint.log) == 1


def test_refused_access(endpoint, weights):
    checkpoint = lazyckpt.open(URL)
    endpoint.intercept = lambda exchange: exchange.fail(403, "AccessDenied")
    for work in (checkpoint.load, lambda: lazyckpt.open("s3://models/"), lambda: lazyckpt.save(TENSORS, URL)):
        with pytest.raises(PermissionError, match="AWS_PROFILE"):
            work()
