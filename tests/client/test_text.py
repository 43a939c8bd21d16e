"""What clients show of a user's text can neither drive a terminal nor reorder a line."""

import ctypes
import sys
import unicodedata

import pytest
from kcd._library import Error, warn_user

from tests.repro.support import files_in
from tests.support.daemon import BUILD_DIR, kernel, source

OVERRIDE = "\N{RIGHT-TO-LEFT OVERRIDE}"
MARKS = "\N{LEFT-TO-RIGHT MARK}\N{RIGHT-TO-LEFT MARK}\N{ARABIC LETTER MARK}"
DIRECTING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
CONTROLS = [
    each
    for each in map(chr, range(1, sys.maxunicode + 1))
    if unicodedata.category(each) in ("Cc", "Zl", "Zp")
    or unicodedata.bidirectional(each) in DIRECTING
    or each in MARKS
    or unicodedata.name(each, "").startswith("INTERLINEAR")
    or unicodedata.name(each, "").endswith(("SWAPPING", "FORM SHAPING", "DIGIT SHAPES"))
    if each not in "\t\n"
]
WORDS = [
    "\u05e9\u05dc\u05d5\u05dd",
    # Persian, with a non-joiner.
    "\u0645\u06cc\u200c\u0631\u0648\u0645",
    # Emoji with a joiner, a variation selector and tags.
    "\U0001f469\u200d\U0001f4bb \u2764\ufe0f \U0001f3f4\U000e0067\U000e0062\U000e007f",
]


def escaped(character):
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"


def test_kcdctl_and_python_escape_the_same_controls_and_leave_words_alone(user):
    folders = ["".join(CONTROLS), *WORDS]
    shown = "/".join(["".join(map(escaped, CONTROLS)), *WORDS])
    text = "/".join(folders)
    assert shown in user.refusal("inspect", text)
    assert str(Error(text)) == shown
    with pytest.warns() as warned:
        warn_user(text)
    assert str(warned[0].message) == shown


def save_in_a_missing_folder():
    libkcd = ctypes.CDLL(str(BUILD_DIR / "lib/libkcd.so"))
    libkcd.kcd_save_artifacts.restype = ctypes.c_void_p
    libkcd.kcd_error_message.restype = ctypes.c_char_p
    import kcd

    kcd.compile(kernel())
    error = libkcd.kcd_save_artifacts(f"absent{OVERRIDE}/a.kcdb".encode(), None, None)
    print(libkcd.kcd_error_message(ctypes.c_void_p(error)).decode())


def test_an_error_of_the_c_api_has_its_paths_escaped(user):
    assert f"absent{escaped(OVERRIDE)}/" in user.python(save_in_a_missing_folder)


def test_a_compile_log_and_its_repro_show_an_override_and_the_repro_still_holds_it(user):
    # The override is three bytes, so the assertion fails only where it is still there.
    code = f'static_assert(sizeof("{OVERRIDE}{WORDS[0]}") != 12, "whole"); // {OVERRIDE}'
    message = user.refusal("compile", user.write("k.json", source(code)))
    assert OVERRIDE not in message
    (repro,) = files_in(message)
    assert OVERRIDE not in repro.read_text()
    assert escaped(OVERRIDE) + WORDS[0] in repro.read_text()
    assert "it fails as it was recorded" in user.refusal("replay", repro)
