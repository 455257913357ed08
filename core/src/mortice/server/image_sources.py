"""From an image's URL to upright pixels, within limits."""

import asyncio
import base64
import binascii
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import aiohttp
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from yarl import URL

from mortice.errors import MorticeError, RequestError, one_line

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
FETCH_SECONDS = 10
"""For all of a request's images together."""
MAX_REDIRECTS = 3


def refusal(message: str) -> RequestError:
    return RequestError(message, "messages")


def _too_large() -> RequestError:
    return refusal(f"An image's file is larger than {MAX_BYTES >> 20} MiB.")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise refusal("An image's data: URL must have the form data:image/png;base64,....")
    try:
        data = base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    except (binascii.Error, UnicodeError) as error:
        raise refusal(f"An image's data: URL is not valid base64 ({error}).") from None
    if len(data) > MAX_BYTES:
        raise _too_large()
    return data


def decode(source: bytes | Image.Image) -> Image.Image:
    """The size is checked before any pixel is decoded. An animation gives its first frame."""
    try:
        image = Image.open(BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        _check_size(*image.size)
        image = ImageOps.exif_transpose(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise refusal(f"An image has more than {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise refusal(f"An image's file is none of {', '.join(FORMATS)}.") from None
    except Exception as error:
        raise refusal(f"An image's file is damaged ({one_line(error)}).") from None
    if image.mode.startswith("I;16"):  # Pillow's conversion to RGB would clip these to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise refusal(f"An image of {width}×{height} must have from 1 to {MAX_PIXELS:,} pixels.")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise refusal(f"An image of {width}×{height} is over {MAX_ASPECT_RATIO} times as long as it is wide.")


class Fetcher:
    """Downloads from the listed hosts alone, and never through a proxy."""

    def __init__(self, hosts: Collection[str]) -> None:
        """A host with no port stands for the usual ports of HTTP and HTTPS."""
        self._allowed = {_host_and_port(host) for host in hosts}

    def fetch(self, urls: Sequence[str]) -> list[bytes]:
        checked = [self._check(url, URL()) for url in urls]
        if not checked:
            return []
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a loop running
            return thread.submit(asyncio.run, self._fetch_all(checked)).result()

    def _check(self, written: str, base: URL) -> URL:
        try:
            url = base.join(URL(written))
            ports = [url.port, None] if url.is_default_port() else [url.port]
        except ValueError:
            raise refusal("An image's URL is not valid.") from None
        if url.scheme not in ("http", "https"):
            raise refusal("An image's URL must begin with data:, http: or https:.")
        if not any((url.raw_host, port) in self._allowed for port in ports):
            how, host = "redirects to" if base.host else "names", f"{url.raw_host}:{url.port}"
            raise refusal(
                f"An image's URL {how} {host!r:.100}, which --image-hosts does not "
                "list: send the image as a data: URL."
            )
        return url

    async def _fetch_all(self, urls: list[URL]) -> list[bytes]:
        session = aiohttp.ClientSession(
            trust_env=False,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
        )
        try:
            async with session, asyncio.timeout(FETCH_SECONDS):
                return await asyncio.gather(*(self._fetch(session, url) for url in urls))
        except TimeoutError:
            raise refusal(f"The images were not fetched within {FETCH_SECONDS} seconds.") from None
        except (aiohttp.ClientError, ValueError) as error:
            if isinstance(error, RequestError):
                raise
            raise refusal(f"An image could not be fetched ({one_line(error)}).") from None

    async def _fetch(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = self._check(response.headers["Location"], url)
                    continue
                if response.status != 200:
                    raise refusal(f"{url.host} answered a request for an image with {response.status}.")
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    if max(len(data), response.content_length or 0) > MAX_BYTES:
                        raise _too_large()
                return bytes(data)
        raise refusal(f"An image's URL redirects more than {MAX_REDIRECTS} times.")


def _host_and_port(listed: str) -> tuple[str | None, int | None]:
    fault = MorticeError(f"--image-hosts takes HOST or HOST:PORT, not {listed!r}.")
    try:
        url = URL(f"//{listed}")
    except ValueError:
        raise fault from None
    if not url.raw_host or any(character in listed for character in "/@*?#"):
        raise fault
    return url.raw_host, url.explicit_port
