"""Whether torch's C++ side still uses a store that is written in Python.

C++ keeps only its own half of such a store alive, and calls fail once the Python half is gone.
No call tells whether it holds one, so this reads the reference count.
"""

import ctypes
import functools

from torch._C._distributed_c10d import PrefixStore, Store


def held_by_torch(store: Store) -> bool:
    """True too if there is no telling: a store that is kept too long does less harm."""
    return not _can_count() or _count(store) > 1


def _count(store: Store) -> int:
    # pybind11 puts the C++ object's address first; in that object, the count follows the vtable.
    address = ctypes.c_size_t.from_address(id(store) + object.__basicsize__).value
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


@functools.cache
def _can_count() -> bool:
    if type(Store).__name__ != "pybind11_type":
        return False
    probe = Store()
    holder = PrefixStore("", probe)
    while_held = _count(probe)
    del holder
    return (while_held, _count(probe)) == (2, 1)
