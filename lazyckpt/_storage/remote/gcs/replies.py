"""The replies of the JSON API that come over our connections."""

import msgspec

from lazyckpt._storage.remote.backend import Version
from lazyckpt._storage.remote.http.rest import Answer
from lazyckpt._storage.retry import RemoteError

BINARY = "application/octet-stream"


class Object(msgspec.Struct):
    size: int
    generation: int
    metadata: dict[str, str] = {}

    @property
    def version(self) -> Version:
        return Version(self.size, str(self.generation))


def object_in(answer: Answer) -> Object:
    try:
        return msgspec.json.decode(answer.body, type=Object, strict=False)  # numbers come as strings
    except msgspec.DecodeError as error:
        raise RemoteError(f"the server's reply is not that of Google Cloud Storage ({error})") from None
