"""Credentials, options and redirects, and where secrets must not go."""

import json
import logging
import pickle
import shutil
import traceback

import pytest
import torch

import lazyckpt
from lazyckpt._cli.main import main
from tests.endpoint import Endpoint
from tests.reference import assert_all_same, assert_same
from tests.servers import KEY, SECRET, write_certificates

URL = "s3://models/last.pt"
TOKEN = "secretsessiontoken"


def said(seen):
    return f"{seen.target} {seen.headers}"


def without_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def write_profile(path, key, monkeypatch):
    path.write_text(f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))


def test_keys_profiles_and_endpoints_as_options(s3, weights, folder, tmp_path, monkeypatch):
    url = s3.put(folder / "last.pt")
    without_keys(monkeypatch)
    with pytest.raises(PermissionError, match="No AWS credentials.*AWS_PROFILE.*--anon.*last.pt"):
        lazyckpt.open(url)
    with pytest.raises(PermissionError, match="lab.*could not be found"):
        lazyckpt.open(url, storage_options={"profile": "lab"})
    write_profile(tmp_path / "credentials", KEY, monkeypatch)
    for options in ({"key": KEY, "secret": SECRET}, {"profile": "lab"}):
        assert_all_same(lazyckpt.open(url, storage_options=options).load(), weights)
    with Endpoint(folder.parent) as other:
        options = {"anon": True, "client_kwargs": {"endpoint_url": other.url}}
        assert_all_same(lazyckpt.open(URL, storage_options=options).load(), weights)
        assert other.log and not any("Signature" in said(seen) for seen in other.log)


@pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check signatures")
def test_refused_and_public_access_on_a_real_server(s3, weights, folder, capsys):
    url = s3.put(folder / "last.pt")
    for options in ({"anon": True}, {"key": KEY, "secret": "wrong"}):
        with pytest.raises(PermissionError, match="refused .HTTP 403.*AWS_ACCESS_KEY_ID"):
            lazyckpt.open(url, storage_options=options)
    with pytest.raises(FileNotFoundError, match="No such bucket"):
        lazyckpt.open("s3://absent/last.pt")
    assert main(["ls", url, "--anon"]) == 2
    bucket = s3.url.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    s3.fs.call_s3("put_bucket_policy", Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    assert main(["ls", url, "--anon"]) == 0
    assert "3 tensors" in capsys.readouterr().out
    bare = lazyckpt.open(s3.put(folder / "last.pt", "bare"), storage_options={"anon": True})  # with no right to list
    assert_all_same(bare.load(), weights)


def test_version_ids(s3, weights, folder):
    s3.fs.make_bucket_versioned(s3.url.removeprefix("s3://"))
    url = s3.put(folder / "last.pt")
    first = s3.fs.info(url)["VersionId"]
    checkpoint = lazyckpt.open(f"{url}?versionId={first}")
    torch.save({"new": torch.ones(1)}, folder / "last.pt")
    assert list(lazyckpt.open(s3.put(folder / "last.pt"))) == ["new"]
    assert_all_same(checkpoint.load(), weights)
    for options in ({}, {"requester_pays": True}):
        assert_all_same(lazyckpt.open(url, storage_options={"version_id": first, **options}).load(), weights)


def test_options_of_the_commands(endpoint, weights, tmp_path, monkeypatch, capsys):
    without_keys(monkeypatch)
    options = ["key=12345", "secret=67890", "client_kwargs.region_name=eu-west-3", 'config_kwargs={"read_timeout": 9}']
    arguments = [word for option in options for word in ("--storage-option", option)]
    assert main(["ls", URL, *arguments, "--cache", str(tmp_path / "cache")]) == 0
    assert "3 tensors" in capsys.readouterr().out
    assert all("Credential=12345" in seen.target and "eu-west-3" in seen.target for seen in endpoint.log)
    assert list((tmp_path / "cache").glob("*/*/*"))


@pytest.mark.parametrize(
    ("options", "reason", "header"),
    [
        ({"requester_pays": True}, "requester pays", "x-amz-request-payer"),
        (
            {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}},
            "s3_additional_kwargs",
            "x-amz-server-side-encryption-customer-key",
        ),
        ({"config_kwargs": {"signature_version": "s3"}}, "another signature version", "authorization"),
    ],
)
def test_what_a_signed_url_cannot_carry_goes_through_s3fs(endpoint, weights, caplog, options, reason, header):
    caplog.set_level(logging.DEBUG, "lazyckpt")
    assert_all_same(lazyckpt.open(URL, storage_options=options).load(), weights)
    assert all(header in seen.headers for seen in endpoint.log)
    assert f"through s3fs, because of {reason}" in caplog.text
    lazyckpt.open(URL, storage_options={"s3_additional_kwargs": {"ACL": "private"}})  # which is for writing
    assert "over direct connections" in caplog.text


def test_proxies(endpoint, weights, monkeypatch):
    with Endpoint(endpoint.root) as proxy:
        assert_all_same(
            lazyckpt.open(URL, storage_options={"config_kwargs": {"proxies": {"http": proxy.url}}}).load(), weights
        )
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        for source in (URL, f"{endpoint.url}/models/last.pt"):
            assert_all_same(lazyckpt.open(source).load(), weights)
        assert all(seen.target.startswith(endpoint.url) for seen in proxy.log)
    assert not endpoint.log


def test_https_through_a_proxy(endpoint, weights, tmp_path, monkeypatch):
    options = {"verify": write_certificates(tmp_path), "headers": {"Authorization": TOKEN}}
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTPS_PROXY", endpoint.url.replace("//", "//user:word@"))
    with Endpoint(endpoint.root, certs=tmp_path) as secure:
        assert_all_same(lazyckpt.open(f"{secure.url}/models/last.pt", storage_options=options).load(), weights)
    assert {seen.headers["Proxy-Authorization"] for seen in endpoint.log} == {"Basic dXNlcjp3b3Jk"}
    assert not any(TOKEN in said(seen) for seen in endpoint.log)
    assert not any("Proxy-Authorization" in seen.headers for seen in secure.log)


def test_certificate_bundles(endpoint, weights, tmp_path, monkeypatch):
    bundle = write_certificates(tmp_path)
    with Endpoint(endpoint.root, certs=tmp_path) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.url)
        web = f"{secure.url}/models/last.pt"
        for source, setting in ((URL, "AWS_CA_BUNDLE"), ("s3://models/", "AWS_CA_BUNDLE"), (web, "SSL_CERT_FILE")):
            with pytest.raises(OSError, match=f"not trusted.*{setting}"):
                lazyckpt.open(source)
        assert_all_same(lazyckpt.open(URL, storage_options={"client_kwargs": {"verify": bundle}}).load(), weights)
        assert_all_same(lazyckpt.open(web, storage_options={"verify": bundle}).load(), weights)
        for source, setting in (("s3://models/", "AWS_CA_BUNDLE"), (web, "SSL_CERT_FILE")):
            monkeypatch.setenv(setting, bundle)
            assert_all_same(lazyckpt.open(source).load(), weights)


@pytest.mark.parametrize(("url", "options"), [(URL, {}), ("s3://models", {}), (URL, {"requester_pays": True})])
def test_a_bucket_in_another_region(endpoint, weights, url, options):
    def insist(exchange):
        if "ap-east-1" not in said(exchange.seen):
            exchange.fail(301, "PermanentRedirect", {"x-amz-bucket-region": "ap-east-1"})

    endpoint.intercept = insist
    checkpoint = lazyckpt.open(url, storage_options=options)
    assert_all_same(pickle.loads(pickle.dumps(checkpoint)).load(), weights)
    assert all("ap-east-1" in said(seen) for seen in endpoint.log[1:])


def test_a_policy_against_signed_urls(endpoint, weights):
    endpoint.intercept = lambda exchange: "X-Amz-Signature" in exchange.query and exchange.fail(403, "AccessDenied")
    assert_all_same(lazyckpt.open(URL).load(), weights)
    assert sum("X-Amz-Signature" in seen.target for seen in endpoint.log) == 2


def test_expired_signatures_and_credentials_are_renewed(endpoint, weights, tmp_path, monkeypatch):
    without_keys(monkeypatch)
    write_profile(tmp_path / "credentials", "OLDKEY", monkeypatch)
    checkpoint = lazyckpt.open(URL, storage_options={"profile": "lab"})
    endpoint.then(lambda exchange: exchange.fail(403, "AccessDenied"))
    assert_all_same(checkpoint.load(), weights)
    write_profile(tmp_path / "credentials", "NEWKEY", monkeypatch)
    endpoint.intercept = lambda exchange: "OLDKEY" in said(exchange.seen) and exchange.fail(400, "ExpiredToken")
    assert_all_same(checkpoint.load(), weights)
    assert "NEWKEY" in endpoint.log[-1].target


@pytest.mark.parametrize("options", [{}, {"requester_pays": True}])
@pytest.mark.parametrize("status", [403, 400, 500])
def test_secrets_stay_out_of_errors_logs_and_pickles(endpoint, weights, monkeypatch, caplog, options, status):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    caplog.set_level(logging.DEBUG)
    checkpoint = lazyckpt.open(URL, storage_options=options)
    endpoint.intercept = lambda exchange: exchange.fail(status, "Nope")
    with pytest.raises(OSError, match=f"HTTP {status}") as caught:
        checkpoint.load()
    assert TOKEN in said(endpoint.log[-1])
    shown = f"{traceback.format_exception(caught.value)} {checkpoint!r} {pickle.dumps(checkpoint)} {caplog.text}"
    assert not [secret for secret in (TOKEN, SECRET, "Signature=") if secret in shown]


@pytest.mark.parametrize("options", [{}, {"block_size": 0}])
def test_a_signed_url_is_shown_without_its_secrets(endpoint, weights, options):
    url = f"{endpoint.url.replace('//', '//user:hidden@')}/models/last.pt?Signature=hidden"
    checkpoint = lazyckpt.open(url, storage_options=options)
    assert all("Signature=hidden" in seen.target and "authorization" in seen.headers for seen in endpoint.log)
    endpoint.intercept = lambda exchange: exchange.fail(403, "AccessDenied")
    with pytest.raises(PermissionError, match="models/last.pt") as caught:
        checkpoint.load()
    assert "hidden" not in f"{traceback.format_exception(caught.value)} {checkpoint!r}"


def test_credentials_do_not_follow_a_redirect(endpoint, weights, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    with Endpoint(endpoint.root) as other:
        endpoint.intercept = lambda exchange: exchange.reply(307, "", {"Location": f"{other.url}/{exchange.key}"})
        headers = {"headers": {"Authorization": TOKEN, "X-Api-Key": TOKEN}}
        for source, options in ((f"{endpoint.url}/models/last.pt", headers), (URL, {})):
            assert_all_same(lazyckpt.open(source, storage_options=options).load(), weights)
        with pytest.raises(OSError, match="HTTP 307"):
            lazyckpt.open(URL, storage_options={"requester_pays": True})
        assert all(TOKEN in said(seen) for seen in endpoint.log)
        assert other.log and not any(TOKEN in said(seen) for seen in other.log)


def test_web_servers_with_odd_ways(endpoint, weights, folder):
    url = f"{endpoint.url}/models/last.pt"
    endpoint.intercept = lambda exchange: exchange.serve(headers={"ETag": None})
    checkpoint = lazyckpt.open(url)
    assert_same(checkpoint["c"].numpy(), weights["c"])
    endpoint.intercept = lambda exchange: exchange.serve(headers={"ETag": None, "Last-Modified": "another day"})
    with pytest.raises(lazyckpt.SourceChangedError):
        checkpoint.load()
    endpoint.intercept = lambda exchange: exchange.serve(headers={"Content-Encoding": "gzip"})
    with pytest.raises(OSError, match="compresses"):
        lazyckpt.open(url)
    endpoint.intercept = lambda exchange: exchange.reply(302, "", {"Location": "again"})
    with pytest.raises(OSError, match="redirects more than"):
        lazyckpt.open(url)
    (folder / "last.pt").rename(folder / "model.bin")
    endpoint.intercept = lambda exchange: (
        exchange.path == "/models" and exchange.reply(301, "", {"Location": "models/"})
    )
    assert_all_same(lazyckpt.open(f"{endpoint.url}/models").load(), weights)


def test_the_hub_is_pinned_to_a_commit_and_keeps_its_token(hub, endpoint, weights, folder):
    checkpoint = lazyckpt.open("hf://org/model", storage_options=hub.options)
    (folder.parent / "later").mkdir()
    torch.save({"new": torch.ones(1)}, folder.parent / "later" / "last.pt")
    hub.repository.branches |= {"main": "later", "refs/pr/1": "models"}
    hub.repository.signature = "second-signature"
    endpoint.intercept = lambda exchange: "first-signature" in exchange.path and exchange.fail(403, "AccessDenied")
    assert_all_same(checkpoint.load(), weights)
    assert (checkpoint.stats.requests, checkpoint.stats.bytes_read) == (len(hub.log + endpoint.log), endpoint.totals[1])
    assert b"signature" not in pickle.dumps(checkpoint)
    assert list(lazyckpt.open("hf://org/model/last.pt", storage_options=hub.options)) == ["new"]
    assert list(lazyckpt.open("hf://org/model@refs/pr/1/last.pt", storage_options=hub.options)) == list(weights)
    assert all("hf_secrettoken" in said(seen) for seen in hub.log)
    assert not any("hf_secrettoken" in said(seen) for seen in endpoint.log)


def test_the_hub_refusing(hub, weights):
    for url, cause in (("hf://org/absent", "No such repository.*HF_TOKEN"), ("hf://org/model@v9", "No such revision")):
        with pytest.raises(FileNotFoundError, match=cause):
            lazyckpt.open(url, storage_options=hub.options)
    with pytest.raises(ValueError, match="hf://org/model"):
        lazyckpt.open("hf://gpt2", storage_options=hub.options)
    hub.then(lambda exchange: exchange.reply(503), hub.repository, lambda exchange: exchange.reply(403))
    with pytest.raises(PermissionError, match="gated.*HF_TOKEN"):
        lazyckpt.open("hf://org/model/last.pt", storage_options=hub.options)
