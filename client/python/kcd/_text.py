"""Shows users' text safely in messages."""

import re

# The ranges of IsControl in base/text.cc, but for the tabs and line feeds that lay a message out.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f\ufff9-\ufffb]"
)


def printable(message: str) -> str:
    """Escapes the characters that drive a terminal, break a line or reorder text."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"

    return _CONTROL.sub(escape, message)
