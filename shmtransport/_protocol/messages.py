"""Handshake messages as bytes, without any I/O: "SHMT", a little-endian u16 length, a JSON object.

This framing and the "hello" and "refuse" messages never change, so that any two releases can
tell each other that they do not match. Unknown keys are ignored.
"""

import json
import struct
from typing import Any

from shmtransport._errors import ProtocolError

Message = dict[str, Any]

_MAGIC = b"SHMT"
_PREFIX = struct.Struct("<4sH")
_MAX_BODY_BYTES = 8192

_FIELDS: dict[str, dict[str, type]] = {
    "hello": {"versions": list, "nonce": str},
    "refuse": {"error": str, "reason": str},
    "proof": {"mac": str},
    "join": {"rank": int},
    "pair": {"rank": int},
    "terms": {"transports": list, "ring_bytes": int, "max_message_bytes": int, "process": str},
    "invite": {"name": str, "connector_token": str, "listener_token": str},
    "token": {"token": str},
    "offer": {"size": int, "nonce": str, "name": str, "note": str},
    "done": {},
    "unavailable": {"reason": str},
}


def encode(kind: str, **fields: object) -> bytes:
    """Return the bytes of a message of this kind."""
    body = json.dumps({"type": kind, **fields}).encode()
    return _PREFIX.pack(_MAGIC, len(body)) + body


class Decoder:
    """Decodes one message from pieces of any size. `missing` is how many bytes to read next.

    It never asks for more than the message, because the pipe's own data follows the last one.
    """

    def __init__(self) -> None:
        self._bytes = b""
        self.missing = _PREFIX.size

    def feed(self, piece: bytes) -> Message | None:
        """Add bytes, and return the message once it is whole. Bad ones raise `ProtocolError`."""
        self._bytes += piece
        if not _MAGIC.startswith(self._bytes[: len(_MAGIC)]):
            raise ProtocolError(f"the other end is not shmtransport: it sent {self._bytes!r}")
        total = _PREFIX.size
        if len(self._bytes) >= total:
            length = _PREFIX.unpack_from(self._bytes)[1]
            if length > _MAX_BODY_BYTES:
                raise ProtocolError(
                    f"the other end announced a handshake message of {length} bytes"
                )
            total += length
        self.missing = total - len(self._bytes)
        return None if self.missing else _parse(self._bytes[_PREFIX.size :])


def _parse(body: bytes) -> Message:
    try:
        message = json.loads(body.decode())
    except (ValueError, RecursionError):
        raise ProtocolError("the other end sent a handshake message that is not JSON") from None
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise ProtocolError("the other end sent a handshake message of no known type")
    for name, wanted in _FIELDS[kind].items():
        value = message.get(name)
        # Text from the other end goes into errors and logs, so it may hold no control codes.
        if type(value) is not wanted or (isinstance(value, str) and not value.isprintable()):
            raise ProtocolError(f"the other end sent a {kind!r} message with a bad {name!r}")
    return dict(message)
