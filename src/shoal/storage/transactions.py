"""A file that changes only by whole commits, for a library that does not survive a failed write."""

import io
import os
from pathlib import Path
from typing import Any


class TransactionalFile(io.RawIOBase):
    """A new binary file whose writes never fail. `commit` raises instead, and closing restores the last commit.

    What lies past the committed length goes straight to disk, where it can be cut off again. Changes to committed
    bytes wait in memory until everything else is safely written, and then need no more space.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self._position = self._length = self._on_disk = self._committed = 0
        self._waiting: list[tuple[int, bytes]] = []
        self._failure: OSError | None = None

    def commit(self) -> None:
        self._extend(self._length, b"")
        if self._failure:
            raise self._failure
        os.fsync(self._descriptor)  # A network file system reports a full disk only now.
        self._committed = max(self._committed, self._length)
        for start, data in self._waiting:
            self._write_at(start, data)
        os.ftruncate(self._descriptor, self._length)
        self._committed = self._on_disk = self._length
        self._waiting = []

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        super().close()
        if descriptor >= 0:
            try:
                os.ftruncate(descriptor, self._committed)
            finally:
                os.close(descriptor)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._length = self._position if size is None else size
        return self._length

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self._position += len(view)
        view[:] = os.pread(self._descriptor, len(view), start).ljust(len(view), b"\0")
        for at, data in self._waiting:
            low, high = max(at, start), min(at + len(data), self._position)
            if low < high:
                view[low - start : high - start] = data[low - at : high - at]
        return len(view)

    def write(self, buffer: Any) -> int:
        data, start = bytes(buffer), self._position
        self._position += len(data)
        self._length = max(self._length, self._position)
        overlap = max(0, self._committed - start)
        if overlap < len(data):
            self._extend(start + overlap, data[overlap:])
        if waiting := data if self._failure else data[:overlap]:
            self._waiting.append((start, waiting))
        return len(data)

    def _extend(self, start: int, data: bytes) -> None:
        """Fills any gap before `start`, since a hole would need space when it is written later."""
        if self._failure:
            return
        try:
            self._write_at(self._on_disk, bytes(max(0, start - self._on_disk)))
            self._write_at(start, data)
            self._on_disk = max(self._on_disk, start + len(data))
        except OSError as error:
            self._failure = error

    def _write_at(self, start: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], start + written)
