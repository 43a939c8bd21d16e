"""The samples that earlier versions wrote, which tests/stored/README.md lists."""

import shutil

from tests.support.daemon import SOURCE_DIR

STORED = SOURCE_DIR / "tests/stored"


def copy_cache(folder, *parts):
    """Makes `folder` a private cache with these parts of the sample, such as "modules-v1"."""
    for part in parts:
        shutil.copytree(STORED / "cache-1" / part, folder / part)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
