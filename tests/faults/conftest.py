import pytest

from tests.fleet.conftest import pki, user  # noqa: F401


@pytest.fixture
def start_with(start_daemon, stand_in, short_dir):
    """Starts a daemon whose C++ compiler runs these lines of bash before each compile."""

    def start(lines, *flags):
        compiler = short_dir / "toolchain/bin/c++"
        compiler.parent.mkdir(parents=True)
        compiler.write_text(
            f'#!/bin/bash\nif [[ $* == *" -o "* ]]; then\n{lines}\nfi\nexec /usr/bin/c++ "$@"\n'
        )
        compiler.chmod(0o755)
        return start_daemon(*stand_in.flags, "--workers=1", "--cxx", compiler, *flags)

    return start
