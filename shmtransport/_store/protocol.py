"""The encoding of requests and responses. Any change here needs a new number in `SERVICE`.

`_core/binding/store.c` has its own copy of the two headers, and of SET, GET, ADD and DONE.
"""

import struct
from collections.abc import Iterable
from typing import Final

from shmtransport._errors import ProtocolError

SERVICE = "store 2"
MAX_MESSAGE_BYTES = 1 << 30  # the limit for a request or a response

# The time of sending, the request's number, the operation and the key's length. The key and the
# body follow. The time is 0 if the master has another clock. The number 0 asks for no response.
REQUEST = struct.Struct("<QQBI")
# The request's number and the outcome. The body follows.
RESPONSE = struct.Struct("<QB")
INTEGER = struct.Struct("<q")
_LENGTH = struct.Struct("<I")

# The operations. They are plain numbers, because an enum lookup takes as long as a whole send.
SET: Final = 1
GET: Final = 2
ADD: Final = 3
WAIT: Final = 4
CHECK: Final = 5
COMPARE_SET: Final = 6
DELETE: Final = 7
APPEND: Final = 8
MULTI_GET: Final = 9
MULTI_SET: Final = 10
COUNT_KEYS: Final = 11
LIST_KEYS: Final = 12
PUSH: Final = 13
POP: Final = 14
QUEUE_LENGTH: Final = 15
BARRIER: Final = 16
AWAIT_COUNT: Final = 17
CLOCK: Final = 18
# The body of these three is the number of an earlier request.
CANCEL: Final = 19  # stop waiting for keys, and respond now
WITHDRAW: Final = 20  # the caller has left, so undo its pop, or its arrival at a closed barrier
CONFIRM: Final = 21  # the item of that pop has reached its caller

# The outcomes.
DONE: Final = 0
CANCELLED: Final = 1  # the body lists the keys that were still missing
NOT_A_NUMBER: Final = 2
EMPTY: Final = 3
TOO_LARGE: Final = 4

# The counter of processes that have joined. It is not valid UTF-8, so no str key collides with it.
JOINED_KEY = b"\xffjoined"


def list_parts(items: Iterable[bytes]) -> list[bytes]:
    """Encode a list as buffers to send, with each item preceded by its length."""
    return [part for item in items for part in (_LENGTH.pack(len(item)), item)]


def pack_list(items: Iterable[bytes]) -> bytes:
    """Encode a list as one body."""
    return b"".join(list_parts(items))


def unpack_list(body: bytes) -> list[bytes]:
    """Decode a body that `pack_list` or `list_parts` made."""
    items, end = [], 0
    while end < len(body):
        start = end + _LENGTH.size
        end = start + int.from_bytes(body[end:start], "little")
        items.append(body[start:end])
    if end > len(body):
        raise ProtocolError("a list ends in the middle of an item")
    return items


def unpack_integer(body: bytes) -> int:
    """Decode a body that is one signed 64-bit integer."""
    if len(body) != INTEGER.size:
        raise ProtocolError(f"a number has {len(body)} bytes")
    return int.from_bytes(body, "little", signed=True)
