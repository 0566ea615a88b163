"""Writes the C source of the cffi extension. Usage: generate_ffi.py PREPROCESSED_HEADER OUTPUT"""

import sys
from pathlib import Path

import cffi

# module.c has the extension's entry, which calls cffi's under this name.
RENAME = "#define PyInit__ffi dfpy_init_ffi"


def main(header: str, output: str) -> None:
    ffi = cffi.FFI()
    ffi.cdef(Path(header).read_text(encoding="utf-8"))
    ffi.set_source("dflowc._binding._ffi", f'#include "host/runtime.h"\n{RENAME}')
    ffi.emit_c_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
