"""The build's check of includes, on copies of the source that break its rules."""

import shutil
import subprocess
import sys

import pytest

from tests.support.daemon import BUILD_DIR, SOURCE_DIR


@pytest.mark.parametrize(
    ("file", "header", "complaint"),
    [
        ("daemon/pool/job.h", "base/file.h", None),
        ("daemon/pool/job.h", "daemon/rpc/server.h", "folders include each other"),
        ("cache/entry.cc", "proto/support/target.h", "kcd_cache does not link kcd_proto"),
        ("client/cpp/bundle/layer.cc", "kernels/planner.h", "does not link kcd_kernels"),
    ],
)
def test_the_build_refuses_a_circle_and_an_include_of_what_is_not_linked(
    file, header, complaint, tmp_path
):
    for part in ("base", "proto", "kernels", "cache", "daemon", "client"):
        shutil.copytree(SOURCE_DIR / part, tmp_path / part)
    targets = tmp_path / "targets.tsv"
    targets.write_text(
        (BUILD_DIR / targets.name).read_text().replace(str(SOURCE_DIR), str(tmp_path))
    )
    with (tmp_path / file).open("a") as source:
        source.write(f'#include "{header}"\n')
    command = [sys.executable, SOURCE_DIR / "scripts/check_includes.py", tmp_path, targets]
    check = subprocess.run(command, capture_output=True, text=True)
    assert check.returncode == (complaint is not None)
    assert (complaint or "") in check.stderr
