"""Folders of parts that never change, of which the older ones may lie in a run's storage and not in the folder.

The record and a large ledger are such folders. A part is uploaded once, beside Ray's checkpoints and not into one,
since Ray deletes those. The folder's *index* says where each has gone, and goes wherever the folder is copied.
"""

import json
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from raysplit.cluster import storage
from raysplit.cluster.remote import reaching
from raysplit.cluster.storage import PARTS, Folder
from raysplit.errors import InputError, StoreError

INDEX = "_elsewhere.json"
VERSION = 1


class Upload(NamedTuple):
    """The parts that one start of a run has uploaded."""

    start: int
    run: str | None  # the path or the URI of its folder in Ray's storage, if it has one
    path: str  # of that folder, within its file system
    names: list[str]


class StoredPart(NamedTuple):
    filesystem: Any
    path: str

    def read(self) -> bytes:
        with reaching(self.path), self.filesystem.open_input_file(self.path) as file:
            return file.read()


def read_index(folder: Folder) -> list[Upload]:
    path = f"{folder.path}/{INDEX}"
    if (data := storage.read_if_there(folder.filesystem, path)) is None:
        return []
    try:
        stored = json.loads(data)
        version = stored["version"]
        if version <= VERSION:
            return [Upload(int(each["start"]), each["run"], each["path"], each["names"]) for each in stored["uploads"]]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is truncated or damaged. Restore it, or resume from another checkpoint.") from error
    raise InputError(f"{path} has format version {version}, and this raysplit reads up to {VERSION}. Upgrade it.")


def _look_for(upload: Upload, name: str, near: Sequence[Folder]) -> tuple[Upload, dict[str, StoredPart]]:
    """Returns the upload with the place where it is now, and those of its parts that are there. One listing each."""
    for run in _runs_to_try(upload, near):
        below = f"{run.path}/{PARTS}/{upload.start}/{name}"
        try:
            with reaching(below):
                entries = run.filesystem.get_file_info(pa.fs.FileSelector(below, allow_not_found=True, recursive=True))
        except (OSError, StoreError, ValueError):
            continue
        if paths := {each.path for each in entries}:
            there = [each for each in upload.names if f"{below}/{each}" in paths]
            found = {each: StoredPart(run.filesystem, f"{below}/{each}") for each in there}
            return upload._replace(run=run.public_place or upload.run, path=run.path), found
    return upload, {}


def _runs_to_try(upload: Upload, near: Sequence[Folder]) -> Iterator[Folder]:
    """A whole run may have been moved, so the folders around its checkpoint come first."""
    yield from near
    yield from (Folder(each.filesystem, upload.path, None) for each in near)  # the URI may need a password
    if upload.run is not None and upload.run not in [each.public_place for each in near]:
        try:
            yield Folder.at(upload.run)
        except (OSError, StoreError, ValueError):
            return


def all_parts(folder: Folder, name: str) -> dict[str, StoredPart | None]:
    """Returns each part of the folder of this `name` in a checkpoint or an `output_dir`. None for one that is gone."""
    own = folder.below(name)
    entries = own.filesystem.get_file_info(pa.fs.FileSelector(own.path, allow_not_found=True, recursive=True))
    found: dict[str, StoredPart | None] = {
        each.path[len(own.path) + 1 :]: StoredPart(own.filesystem, each.path) for each in entries if each.is_file
    }
    for upload in read_index(own):
        if lacking := [each for each in upload.names if each not in found]:
            _, there = _look_for(upload, name, folder.parents())
            found |= {each: there.get(each) for each in lacking}
    return found


class PartFolder:
    """Such a folder on this node, in an `output_dir` or a checkpoint. Only rank 0 changes it."""

    def __init__(self, parent: Path, name: str) -> None:
        self.path = parent / name
        self._elsewhere: dict[str, StoredPart] = {}  # those that `start_from` has found

    @property
    def uploaded(self) -> set[str]:
        """The names of the parts that the index lists."""
        return {name for upload in self._index() for name in upload.names}

    def own_names(self) -> list[str]:
        """Returns the names of the parts that are here."""
        paths = (path for path in self.path.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.path).as_posix() for path in paths if path.name[0] not in "._")

    def read(self, name: str) -> bytes | None:
        """Returns a part from wherever it is, or None if it is gone."""
        if (self.path / name).is_file():
            return (self.path / name).read_bytes()
        return self._elsewhere[name].read() if name in self._elsewhere else None

    def start_from(self, checkpoint: Path | None, near: Sequence[Folder], will_upload: bool) -> list[str]:
        """Makes this a copy of a checkpoint's folder, or empties it. It reads no part, and returns those that are gone.

        Parts may have been uploaded to the folders `near`, or to where the index says.
        """
        source = PartFolder(checkpoint, self.path.name) if checkpoint else None
        uploads = source._index() if source else []
        held = {(upload.start, name) for upload in self._index() for name in upload.names}
        wanted = [name for upload in uploads for name in upload.names if (upload.start, name) in held]
        self._replace_with(source, keeping=set(wanted).intersection(self.own_names()))

        own = set(self.own_names())
        index = []
        gone = []
        for upload in uploads:
            if will_upload or not own.issuperset(upload.names):
                upload, there = _look_for(upload, self.path.name, near)
                self._elsewhere |= there
                gone += [name for name in upload.names if name not in there and name not in own]
                # One whose upload was cut short is uploaded again.
                upload = upload._replace(names=[name for name in upload.names if name in there or name not in own])
            index.append(upload)
        self._write_index(index)
        return gone

    def copy_into(self, checkpoint: Path) -> None:
        """The copy is made of hard links."""
        if self.path.is_dir():
            PartFolder(checkpoint, self.path.name)._replace_with(self, keeping=())

    def _replace_with(self, source: "PartFolder | None", keeping: Collection[str]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{self.path.name}-", dir=self.path.parent) as staging:
            made = Path(staging, self.path.name)
            made.mkdir()
            paths = {name: self.path / name for name in keeping}
            if source is not None:
                paths |= {name: source.path / name for name in (*source.own_names(), INDEX)}
            for name, path in paths.items():
                if path.is_file():
                    storage.link(path, made / name)
            shutil.rmtree(self.path, ignore_errors=True)
            shutil.move(made, self.path)

    def note_upload(self, names: Collection[str], start: int, run: Folder) -> dict[str, Path]:
        """Adds those of these parts to the index that it lacks. Returns them, by their paths below the `run`."""
        new = sorted(set(names) - self.uploaded)
        index = {upload.start: upload for upload in self._index()}
        before = index[start].names if start in index else []
        index[start] = Upload(start, run.public_place, run.path, [*before, *new])
        self._write_index(list(index.values()))
        return {f"{PARTS}/{start}/{self.path.name}/{name}": self.path / name for name in new}

    def keep_only(self, names: Collection[str]) -> None:
        """Forgets all other parts. Their uploads stay, since an earlier checkpoint may need them."""
        for name in set(self.own_names()).difference(names):
            (self.path / name).unlink()
        self._write_index([each._replace(names=[own for own in each.names if own in names]) for each in self._index()])

    def _index(self) -> list[Upload]:
        return read_index(Folder.at(self.path))

    def _write_index(self, uploads: Sequence[Upload]) -> None:
        """It is replaced and not changed, since checkpoints have links to it."""
        listed = [
            {"start": each.start, "run": each.run, "path": each.path, "names": each.names}
            for each in uploads
            if each.names
        ]
        if not listed:
            (self.path / INDEX).unlink(missing_ok=True)
            return
        unfinished = self.path / f".{INDEX}"
        unfinished.write_text(json.dumps({"version": VERSION, "uploads": listed}))
        unfinished.replace(self.path / INDEX)
