"""Links object files into this process."""

import itertools
import sys
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT

# JITLink allocates an object's sections together. RuntimeDyld, the only linker on Windows, maps each on its
# own, possibly beyond the 2 GiB reach of a relative relocation, so there the code uses absolute addresses.
NEEDS_ABSOLUTE_ADDRESSES = sys.platform == "win32"
_library_indices = itertools.count()


class Library(Protocol):
    """Loaded code, which is freed when this object is collected."""

    def __getitem__(self, symbol: str, /) -> int:
        """Return the address of `symbol`."""


@cache
def _get_llvm_linker() -> LLJIT:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=not NEEDS_ABSOLUTE_ADDRESSES)


def link_with_llvm(object_file: bytes, symbols: Iterable[str]) -> Library:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_get_llvm_linker(), f"circlet{next(_library_indices)}")


def link_object(object_file: bytes, symbols: Iterable[str]) -> Library:
    """Link `object_file`, without LLVM if possible: its import would dominate a warm start."""
    if sys.platform == "linux":
        from circlet.codegen.runtime.elf_loader import load_elf_object

        if library := load_elf_object(object_file):
            return library
    return link_with_llvm(object_file, symbols)
