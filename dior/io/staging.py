"""A file that HDF5 writes for minutes, and that appears whole or not at all."""

import glob
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class DeferringFile(io.FileIO):
    """Keeps a failed write from HDF5, which can't close a file after one and may crash the process."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = whole = memoryview(data).cast("B")
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.failure else super().truncate(size)

    def raise_failure(self) -> None:
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror, str(Path(self.name).parent))


@contextmanager
def staged_file(path: Path) -> Iterator[DeferringFile]:
    """Like `atomic_path`, but what a killed run leaves has another suffix, and the next run removes it."""
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        abandoned.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with DeferringFile(partial, "w+") as disk:
            yield disk
            disk.raise_failure()
            os.fsync(disk.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
