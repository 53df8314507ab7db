"""Writing a file so that it is either complete or untouched."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

#: The scratch folders in use, for a signal handler to remove.
scratch_folders: set[Path] = set()


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path of the same name, which replaces `path` once the block ends without an error."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")
    for place in filter(Path.exists, (target, target.parent)):
        # A rename ignores the file's permissions, and the superuser passes every access check.
        if not os.access(place, os.W_OK) or not (place.is_dir() or place.stat().st_mode & 0o222):
            raise PermissionError(f"Cannot write {path}: {place} is read-only. Choose another name.")
    scratch_folders.add(folder := target.parent / f".adae-{uuid4().hex}")
    try:
        folder.mkdir(0o700)
        yield (scratch := folder / Path(path).name)
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        scratch_folders.discard(folder)
