"""Multipart forms, read and sent on in pieces, so that a file is never in memory as a whole."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.memory import DECODED_COPIES
from sluiceway.gateway.http.wire import Http
from sluiceway.store.errors import Refusal, bad_request

CHUNK_BYTES = 256 * 1024
MOST_FIELDS = 1000
MOST_FILES = 32

_ESCAPES = str.maketrans({'"': "%22", "\\": "%5C", "\r": "%0D", "\n": "%0A"})


class Spool:
    """A temporary file, encrypted under a key that only this object has."""

    def __init__(self) -> None:
        self.size, self.head = 0, b""
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16)))
        self._encrypt = self._cipher.encryptor().update
        self._file = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self.head += data[: 4096 - len(self.head)]
        self.size += len(data)
        self._file.write(self._encrypt(data))

    async def chunks(self) -> AsyncIterator[bytes]:
        decrypt = self._cipher.decryptor().update
        for start in range(0, self.size, CHUNK_BYTES):
            self._file.seek(start)
            yield decrypt(self._file.read(CHUNK_BYTES))
            await asyncio.sleep(0)

    def close(self) -> None:
        self._file.close()


class Upload(NamedTuple):
    field: str
    filename: str
    content_type: str
    content: Spool


class _FormReader:
    def __init__(self, cleanup: contextlib.ExitStack, most_text: int) -> None:
        self.fields: Object = {}
        self.files: list[Upload] = []
        self.is_complete = False
        self.text_bytes = 0
        self._cleanup, self._most_text, self._parts = cleanup, most_text, 0
        self._header = bytearray()

    def on_part_begin(self) -> None:
        self._headers: dict[str, str] = {}
        self._text, self._parts = bytearray(), self._parts + 1

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        name = self._header.decode("latin-1").lower()
        self._headers[name] = self._headers.get(name, "") + data[start:end].decode("latin-1")

    def on_header_end(self) -> None:
        self._header.clear()

    def on_headers_finished(self) -> None:
        _, options = parse_options_header(self._headers.get("content-disposition"))
        self._name, self._spool = options.get(b"name", b"").decode(), None
        if (filename := options.get(b"filename")) is not None:
            self._spool = self._cleanup.enter_context(contextlib.closing(Spool()))
            kind = self._headers.get("content-type", "application/octet-stream")
            self.files.append(Upload(self._name, filename.decode(errors="replace"), kind, self._spool))
        if self._parts > MOST_FIELDS or len(self.files) > MOST_FILES:
            raise Refusal(413, "too_large", f"A form can have {MOST_FIELDS} fields and {MOST_FILES} files.")

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._spool:
            self._spool.write(data[start:end])
            return
        self._text += data[start:end]
        self._count(end - start)

    def on_part_end(self) -> None:
        if not self._spool:
            text, earlier = self._text.decode(), self.fields.get(self._name)
            self.fields[self._name] = text if earlier is None else [*_as_list(earlier), text]

    def on_end(self) -> None:
        self.is_complete = True

    def _count(self, size: int) -> None:
        self.text_bytes += size
        if self.text_bytes > self._most_text:
            raise Refusal(413, "too_large", "The form's text fields are larger than `max_body`.")


def is_form(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/")


async def read_form(http: Http, cleanup: contextlib.ExitStack) -> tuple[Object, list[Upload]]:
    """Its text fields, of which a repeated one is a list, and its files, which last until `cleanup`."""
    form = _FormReader(cleanup, http.server.max_body)
    try:
        boundary = parse_options_header(http.headers.get("content-type"))[1].get(b"boundary")
        if not boundary:
            raise bad_request("The body must be multipart/form-data, with a boundary.")
        callbacks = {name: getattr(form, name) for name in dir(form) if name.startswith("on_")}
        parser = MultipartParser(boundary, callbacks)  # type: ignore[arg-type]

        async def take(piece: bytes) -> None:
            parser.write(piece)
            spooled = sum(min(each.content.size, CHUNK_BYTES) for each in form.files)
            await http.reserve(DECODED_COPIES * form.text_bytes + spooled)

        await http.upload(take)
    except (FormParserError, UnicodeError):
        raise bad_request("The body is not a valid multipart form with UTF-8 fields.") from None
    if not form.is_complete:
        raise bad_request("The form ends before its closing boundary.")
    return form.fields, form.files


def encode_form(fields: Object, files: list[Upload]) -> tuple[dict[str, str], AsyncIterator[bytes]]:
    """Its headers and its body. It is written anew, so that the upstream reads what the gateway has read."""
    boundary, parts = os.urandom(16).hex(), list[bytes | Spool]()

    def opening(name: str) -> str:
        return f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_ESCAPES)}"'

    for name, value in fields.items():
        parts += [f"{opening(name)}\r\n\r\n{each}\r\n".encode() for each in _as_list(value)]
    for each in files:
        head = f'{opening(each.field)}; filename="{each.filename.translate(_ESCAPES)}"'
        kind = "".join(filter(str.isprintable, each.content_type))
        parts += [f"{head}\r\nContent-Type: {kind}\r\n\r\n".encode(), each.content, b"\r\n"]
    parts.append(f"--{boundary}--\r\n".encode())

    async def body() -> AsyncIterator[bytes]:
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                async for chunk in part.chunks():
                    yield chunk

    size = sum(len(each) if isinstance(each, bytes) else each.size for each in parts)
    return {"content-type": f"multipart/form-data; boundary={boundary}", "content-length": str(size)}, body()


def _as_list(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]
