"""NVRTC itself, run on files as they lie on disk."""

import ctypes
import locale
from pathlib import Path

import pytest

LC_GLOBAL_LOCALE = ctypes.c_void_p(-1)


class PlainNvrtc:
    def __init__(self, library):
        library = Path(library)
        self._nvrtc = ctypes.CDLL(str(library))
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        version = (major.value, minor.value)
        ctypes.CDLL(str(library.with_name("libnvrtc-builtins.so.{}.{}".format(*version))))
        # A later NVRTC otherwise opens the driver, to keep a cache.
        self._options = ["--no-cache"] if version >= (12, 9) else []

    def compile(self, file, options):
        """Runs in the file's folder, and gives the PTX or None, and the log."""
        program = ctypes.c_void_p()
        self._nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), file.read_bytes(), file.name.encode(), 0, None, None
        )
        words = [word.encode() for word in (*self._options, *options)]
        # NVRTC sets the process's locale to C, and 12.4 the thread's. Python then reads as ASCII.
        earlier = locale.setlocale(locale.LC_ALL)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(file.parent)
            failed = self._nvrtc.nvrtcCompileProgram(
                program, len(words), (ctypes.c_char_p * len(words))(*words)
            )
        locale.setlocale(locale.LC_ALL, earlier)
        ctypes.CDLL(None).uselocale(LC_GLOBAL_LOCALE)
        result = None if failed else self._fetch(program, "PTX"), self._fetch(program, "ProgramLog")
        self._nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return result

    def _fetch(self, program, part):
        size = ctypes.c_size_t()
        getattr(self._nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.value.decode("latin-1")
