"""Loads the library of examples/plugin with `dlopen`, as Python loads an extension."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def check(library: Path) -> None:
    with ThreadPoolExecutor(4) as threads:
        # This thread is older than the library's thread-local storage.
        threads.submit(int).result()
        plugin = ctypes.CDLL(str(library))
        load = plugin.plugin_load
        load.argtypes, load.restype = [ctypes.c_size_t], ctypes.c_ssize_t

        used = list(threads.map(load, [1000, 1_000_000] * 8))
        assert all(1_000_000 <= size < 1_200_000 for size in used[::2]), used
        assert used[1::2] == [-1] * 8, used


def check_unloading(library: Path) -> None:
    system = ctypes.CDLL(None)
    handle = ctypes.CDLL(str(library))._handle
    assert system.dlclose(ctypes.c_void_p(handle)) == 0
    assert str(library) in Path("/proc/self/maps").read_text(), "dlclose has unmapped it"


if __name__ == "__main__":
    path = Path(sys.argv[1]).resolve()
    # First, since a thread-local destructor that is pending would keep the library loaded too.
    check_unloading(path)
    check(path)
