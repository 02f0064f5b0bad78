"""Downloads from S3, with boto3's own credentials, region and endpoint."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollserve.config.secrets import HIDDEN, hide_secrets_in, shown_location
from rollserve.errors import StartupError
from rollserve.sources.archives import is_inside
from rollserve.sources.cache import Report, megabytes

_PAGE_SIZE = 1000
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Object:
    key: str
    name: str  # relative to the prefix that was listed
    etag: str
    size: int


class Location:
    """s3://bucket/key, which is one object or a prefix of many."""

    def __init__(self, url: str) -> None:
        self._url = shown_location(url)
        if "@" in url.removeprefix("s3://").partition("/")[0] or self._url == f"s3://{HIDDEN}":
            raise StartupError(f"{self._url} has credentials in it. Give them in AWS's variables or files instead.")
        self._bucket, _, self._key = url.removeprefix("s3://").partition("/")
        try:
            import boto3
        except ImportError as error:
            raise StartupError(
                f"{self._url} needs boto3. Install rollserve with its s3 extra, or `pip install boto3`."
            ) from error
        with self._s3_errors():
            self._client: Any = boto3.Session().client("s3")

    def as_object(self) -> Object:
        with self._s3_errors():
            head = self._client.head_object(Bucket=self._bucket, Key=self._key)
        return Object(self._key, self._key.rpartition("/")[2], head["ETag"], head["ContentLength"])

    def as_prefix(self) -> list[Object]:
        prefix = f"{self._key.rstrip('/')}/".lstrip("/")  # The slash keeps models/a from matching models/ab.
        with self._s3_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, PaginationConfig={"PageSize": _PAGE_SIZE}
            )
            listed = [item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/")]
        if not listed:
            raise StartupError(f"There are no files under {self._url}. Check the bucket and the prefix.")
        return [Object(item["Key"], item["Key"].removeprefix(prefix), item["ETag"], item["Size"]) for item in listed]

    def download(self, objects: list[Object], folder: Path, report: Report) -> None:
        total, done = sum(item.size for item in objects), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            report(f"downloading {self._url}: {megabytes(done, total)}")

        for item in objects:
            path = self.place_for(item, folder)
            with self._s3_errors():
                self._client.download_file(self._bucket, item.key, str(path), Callback=advance)

    def place_for(self, item: Object, folder: Path) -> Path:
        if not is_inside(item.name):
            raise StartupError(f"The key {item.key!r} under {self._url} leads outside it. Rename that object.")
        (folder / item.name).parent.mkdir(parents=True, exist_ok=True)
        return folder / item.name

    def read_start(self, item: Object, num_bytes: int) -> bytes:
        if not item.size:
            return b""
        with self._s3_errors():
            reply = self._client.get_object(Bucket=self._bucket, Key=item.key, Range=f"bytes=0-{num_bytes - 1}")
            with contextlib.closing(reply["Body"]) as body:
                return bytes(body.read(num_bytes))

    def read_lines(self, item: Object) -> Iterator[bytes]:
        with self._s3_errors():
            reply = self._client.get_object(Bucket=self._bucket, Key=item.key)
            with contextlib.closing(reply["Body"]) as body:
                yield from body.iter_lines(_READ_BYTES)

    @contextlib.contextmanager
    def _s3_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise StartupError(
                f"Cannot read {self._url}: {hide_secrets_in(str(error))}. Check the URL, and that the AWS "
                "credentials allow s3:ListBucket and s3:GetObject on it."
            ) from error
