"""Named blobs, in a directory or in MongoDB."""

from abc import ABC, abstractmethod
from pathlib import Path

from retrodream.utils.files import write_atomically


class BlobStore(ABC):
    address: str  # safe to show and to save

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the names in sorted order."""

    @abstractmethod
    def write_blob(self, name: str, content: bytes) -> None:
        """Add or replace. A reader sees all of the content or none."""

    @abstractmethod
    def read_blob(self, name: str) -> bytes:
        """Raise KeyError for a missing name."""

    @abstractmethod
    def delete_blob(self, name: str) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass


class DirectoryStore(BlobStore):
    def __init__(self, directory: Path) -> None:
        self._directory, self.address = directory, str(directory)

    def list_names(self) -> list[str]:
        return sorted(path.name for path in self._directory.glob("[!.]*"))

    def write_blob(self, name: str, content: bytes) -> None:
        write_atomically(self._directory / name, content)

    def read_blob(self, name: str) -> bytes:
        try:
            return (self._directory / name).read_bytes()
        except FileNotFoundError:
            raise KeyError(name) from None

    def delete_blob(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)
