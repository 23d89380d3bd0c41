"""Translating the errors of S3, s3fs and botocore into ours."""

import re
from typing import Any, NamedTuple

from lazyckpt._storage import retry
from lazyckpt._storage.retry import RemoteError, TransientError, Unsupported

REGION_HEADER = "x-amz-bucket-region"
TRUST_ADVICE = "set AWS_CA_BUNDLE to the bundle that vouches for it"
_ADVICE = (
    "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, to credentials that may read it "
    "(a save must also list, write and delete); "
    "for a public bucket pass storage_options={'anon': True} or --anon"
)
_CHECKSUM_ADVICE = "if the store is not Amazon's, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
_DAMAGED_ON_THE_WAY = ("BadDigest", "XAmzContentSHA256Mismatch")
_RACED = "ConditionalRequestConflict"  # two conditional writes met, and this one is to be made again
# The codes that stores give when they do not know the checksum that botocore adds to an upload.
_CHECKSUM_REFUSALS = (
    *_DAMAGED_ON_THE_WAY,
    *("InvalidArgument", "InvalidRequest", "MissingContentLength", "NotImplemented", "SignatureDoesNotMatch"),
)
_CODE = r"[A-Za-z][A-Za-z0-9.-]{0,63}"


class ErrorReply(NamedTuple):
    """A reply that refuses a request."""

    status: int
    code: str
    region: str | None  # the bucket's, if the reply names it
    headers: Any
    operation: str

    def suggests_another_region(self) -> bool:
        """Whether botocore would suspect the region. A reply to HeadObject has no body, and so no code."""
        is_bare = (self.operation, self.status) == ("HeadObject", 400)
        return is_bare or self.status in (301, 307) or self.code == "IllegalLocationConstraintException"


def parse_reply(status: int, headers: Any, body: str, operation: str) -> ErrorReply:
    """Parse the error reply to a signed URL."""
    fields = dict(re.findall(f"<(Code|Region)>({_CODE})</", body))
    return ErrorReply(
        status, fields.get("Code", ""), headers.get(REGION_HEADER) or fields.get("Region"), headers, operation
    )


def reply_in(error: BaseException) -> ErrorReply | None:
    """The reply that an error of s3fs or botocore stands for, if any."""
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    if not isinstance(response, dict) or "HTTPStatusCode" not in response.get("ResponseMetadata", {}):
        return None
    about, details = response["ResponseMetadata"], response.get("Error", {})
    headers, code = about.get("HTTPHeaders", {}), str(details.get("Code") or "")
    return ErrorReply(
        about["HTTPStatusCode"],
        code if re.fullmatch(_CODE, code) else "",
        headers.get(REGION_HEADER) or details.get("Region"),
        headers,
        getattr(cause, "operation_name", ""),
    )


def refusal(reply: ErrorReply, name: str) -> Exception:
    status, code = reply.status, reply.code
    if code == "InvalidObjectState":
        return RemoteError("the object is archived; restore it first, as with `aws s3api restore-object`")
    failure = retry.refusal(status, name, _ADVICE, code, reply.headers.get("retry-after"))
    if not isinstance(failure, TransientError) and _may_pass(code):
        failure = TransientError(f"the server answered HTTP {status} {code}")
    if reply.operation in ("PutObject", "UploadPart") and code in _CHECKSUM_REFUSALS:
        if isinstance(failure, TransientError | Unsupported):
            return type(failure)(f"{failure}; {_CHECKSUM_ADVICE}")
        return retry.refusal(status, name, f"{_ADVICE}; {_CHECKSUM_ADVICE}", code)
    return failure


def _may_pass(code: str) -> bool:
    """Whether botocore or s3fs would try again. S3 hands on the errors of its key service with a prefix."""
    from botocore.retries import standard

    context = standard.RetryContext(1, parsed_response={"Error": {"Code": code.removeprefix("KMS.")}})
    checkers = standard.TransientRetryableChecker(), standard.ThrottledRetryableChecker()
    return code in (*_DAMAGED_ON_THE_WAY, _RACED) or any(checker.is_retryable(context) for checker in checkers)


def translated(error: Exception, name: str) -> Exception:
    """An error of s3fs or botocore as one of ours. Mistakes in the options stay as they are."""
    import aiohttp
    from botocore import exceptions, parsers

    if reply := reply_in(error):
        return refusal(reply, name)
    kind = type(error).__name__
    if isinstance(error, exceptions.NoCredentialsError):
        return retry.denied(name, "No AWS credentials were found", _ADVICE)
    if isinstance(error, exceptions.BotoCoreError) and any(word in kind for word in ("Credential", "Token", "Profile")):
        return retry.denied(name, f"The AWS credentials cannot be used ({retry.described(error)})", _ADVICE)
    if "CERTIFICATE_VERIFY_FAILED" in f"{error} {getattr(error, 'kwargs', '')}":
        return RemoteError(f"the server's certificate is not trusted; {TRUST_ADVICE}")
    network = (exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError)
    if isinstance(error, (*network, parsers.ResponseParserError, aiohttp.ClientError, TimeoutError, ConnectionError)):
        return TransientError(retry.described(error))
    if isinstance(error, exceptions.BotoCoreError):
        return ValueError(f"{name}: {retry.described(error)}")
    return error
