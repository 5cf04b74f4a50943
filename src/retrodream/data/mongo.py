"""Chunks in MongoDB. GridFS splits each one, since a document holds at most 16 MB."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from retrodream.data.store import BlobStore
from retrodream.utils.errors import CorruptDataError, RunError, UserError, import_extra

pymongo = import_extra("pymongo", "mongodb")
gridfs = import_extra("gridfs", "mongodb")

GRIDFS_CHUNK_BYTES = 4 << 20
SECRET_OPTIONS = r"(?i)(?:password|authMechanismProperties)=([^&;]+)"


class MongoStore(BlobStore):
    def __init__(self, address: str, dataset: str) -> None:
        scheme, _, rest = address.partition("://")
        credentials, _, location = rest.rpartition("@")
        secrets = [credentials.partition(":")[2], *re.findall(SECRET_OPTIONS, rest)]
        self._secrets = [form for secret in secrets if secret for form in (secret, unquote(secret))]
        try:
            # The driver's errors quote parts of the address, so they are not passed on.
            if re.search(r"[/?]", credentials):
                raise ValueError
            with warnings.catch_warnings(action="error", category=UserWarning):
                timeouts = {"serverSelectionTimeoutMS": 15_000, "socketTimeoutMS": 60_000}
                self._client = pymongo.MongoClient(
                    address, **{key: ms for key, ms in timeouts.items() if key.lower() not in address.lower()}
                )
        except (pymongo.errors.PyMongoError, ValueError, UserWarning):
            raise UserError(
                "--store is not a usable MongoDB address. Write mongodb://USER:PASSWORD@HOST:PORT/DATABASE, "
                "and percent-encode any of @ : / ? % in the password."
            ) from None
        self.address = f"{scheme}://{location.partition('?')[0]}"
        database = self._client.get_default_database("retrodream")
        self._bucket = gridfs.GridFSBucket(database, dataset, chunk_size_bytes=GRIDFS_CHUNK_BYTES)
        self._files = database[f"{dataset}.files"]
        try:
            self.list_names()
        except RunError as error:
            self.close()
            raise UserError(str(error)) from None

    def list_names(self) -> list[str]:
        with self._translate_errors():
            return sorted({file["filename"] for file in self._files.find({}, ["filename"])})

    def write_blob(self, name: str, content: bytes) -> None:
        with self._translate_errors():
            newest = self._bucket.upload_from_stream(name, content)
            self._delete_matching({"filename": name, "_id": {"$lt": newest}})

    def read_blob(self, name: str) -> bytes:
        with self._translate_errors():
            try:
                return self._bucket.open_download_stream_by_name(name).read()
            except gridfs.NoFile:
                raise KeyError(name) from None
            except gridfs.errors.CorruptGridFile as error:
                raise CorruptDataError(f"{name} in {self.address} is corrupt ({error})") from None

    def delete_blob(self, name: str) -> None:
        with self._translate_errors():
            self._delete_matching({"filename": name})

    def close(self) -> None:
        self._client.close()

    def _delete_matching(self, query: dict) -> None:
        for file in list(self._files.find(query, ["_id"])):
            self._bucket.delete(file["_id"])

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except pymongo.errors.PyMongoError as error:
            cause = re.split(r" \(configured timeouts|, Timeout:|, full error", str(error))[0]
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
            raise RunError(
                f"MongoDB at {self.address} failed: {cause}. Check the server and the address, "
                "then repeat the command to resume from the last checkpoint."
            ) from None
