"""A file on disk or behind a URL. Remote access retries, and no message shows a credential."""

import fnmatch
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit, urlunsplit

from maekit.common.console import say
from maekit.common.errors import MaekitError

T = TypeVar("T")
_ATTEMPTS = 7
_FIRST_PAUSE_SECONDS = 0.25
_RATE_LIMIT_PAUSES = (30, 60, 120, 120)  # seconds; the Hub counts requests over five minutes
_EXTRAS = {"s3": "s3", "gs": "gcs"}
SCHEMES = ("http", "https", "s3", "gs", "hf")


def is_url(text: str) -> bool:
    return "://" in text


def without_secrets(text: str) -> str:
    """A URL without its user name, password and query, which is where tokens and signatures live."""
    if not is_url(text):
        return text
    parts = urlsplit(text)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


class Incomplete(OSError):
    """A download ended early or differs from what the manifest lists."""


@dataclass(frozen=True, repr=False)
class Location:
    address: str

    def __repr__(self) -> str:
        return without_secrets(self.address)

    @property
    def remote(self) -> bool:
        return is_url(self.address)

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self._with_path(lambda path: os.path.dirname(path.rstrip("/")) or ".")

    def child(self, name: str) -> Self:
        return self._with_path(lambda path: f"{path.rstrip('/')}/{name}")

    def stat(self) -> tuple[int | None, str]:
        """The size, where a server tells it, and text that changes when the file does."""
        if not self.remote:
            status = os.stat(self.address)
            return status.st_size, str(status.st_mtime_ns)
        info = self.attempt(lambda files, path: files.info(path))
        stamps = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "mtime")
        return info.get("size"), next((str(info[key]) for key in stamps if info.get(key)), "")

    def read(self) -> bytes:
        if not self.remote:
            return Path(self.address).read_bytes()
        return self.attempt(lambda files, path: files.cat_file(path))

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if self.remote:  # how a bucket that may not be listed reports a missing file
                return None
            raise

    def children(self, pattern: str) -> list[Self]:
        paths = self.attempt(lambda files, path: files.ls(path, detail=False))
        names = {without_secrets(path).rstrip("/").rpartition("/")[2] for path in paths}
        return [self.child(name) for name in sorted(fnmatch.filter(names, pattern))]

    def attempt(self, action: Callable[[Any, str], T]) -> T:
        """Call `action(file system, path)`, again with growing pauses while the failure may pass."""
        files, path = self._file_system()
        pauses = iter(_FIRST_PAUSE_SECONDS * 2**number for number in range(_ATTEMPTS - 1))
        rate_limit_pauses = iter(_RATE_LIMIT_PAUSES)
        tries = 0
        while True:
            tries += 1
            try:
                return action(files, path)
            except Exception as error:  # each file system has its own; their text may quote a signed URL
                cause = error.__cause__ if isinstance(error, FileNotFoundError) and self._is_http() else None
                reason = self._reason_to_retry(cause or error)
            pause = next(pauses, None)
            if pause is None and reason == "HTTP 429" and (pause := next(rate_limit_pauses, None)):
                say(f"The server of {self} limits our requests. Waiting for it.")
            if pause is None:
                raise MaekitError(f"Could not fetch {self} in {tries} tries: {reason}. Check the server and run again.")
            time.sleep(pause)

    def _reason_to_retry(self, error: BaseException) -> str:
        """Raises if trying again cannot help."""
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, FileNotFoundError) or status == 404:
            raise FileNotFoundError(2, "No such file", str(self)) from None
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
            raise PermissionError(13, "Access denied; check your credentials", str(self)) from None
        if isinstance(error, Incomplete):
            return str(error)
        if isinstance(error, OSError) and error.errno == 28:
            raise error
        return f"HTTP {status}" if status else type(error).__name__

    def _is_http(self) -> bool:
        return self.address.startswith("http")

    def _file_system(self) -> tuple[Any, str]:
        import fsspec

        scheme = urlsplit(self.address).scheme
        if scheme not in SCHEMES:
            raise MaekitError(f"{self}: only {', '.join(SCHEMES)} URLs are read.")
        try:
            # Not `url_to_fs`, which would follow `::` chains. Listings are not kept, as they would hide changes.
            options: dict[str, Any] = {"use_listings_cache": False}
            if self._is_http():
                import aiohttp

                timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)  # shards may take long
                options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
            return fsspec.filesystem(scheme, **options), self.address
        except ImportError:
            raise MaekitError(f"{scheme}:// needs maekit's `{_EXTRAS.get(scheme)}` extra. Install it.") from None

    def _with_path(self, change: Callable[[str], str]) -> Self:
        if not self.remote:
            return type(self)(change(self.address))
        parts = urlsplit(self.address)
        return type(self)(urlunsplit(parts._replace(path=change(parts.path or "/"))))
