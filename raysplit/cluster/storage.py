"""Paths on a cluster: URIs, what a relative path means on a worker, and checkpoints in shared storage."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from raysplit.cluster import compat
from raysplit.cluster import manifest as manifests
from raysplit.cluster.manifest import DamagedManifestError, Manifest, latest_of
from raysplit.cluster.remote import reaching, retrying
from raysplit.errors import InputError, StoreError
from raysplit.safe_text import with_quoted_credentials, without_credentials

CONFIG_NAME = "raysplit_config.yaml"  # the command's settings
EARLIER = "_raysplit_earlier"  # in output_dir: the files of earlier runs
PARTS = "_raysplit_parts"  # beside a run's checkpoints in Ray's storage. See `record/parts.py`
_WORKING_DIR = "working_dir_files"  # where Ray unpacks a job's --working-dir


def is_uri(place: Any) -> bool:
    return isinstance(place, str) and "://" in place


def join(place: str, name: str) -> str:
    """A URI keeps its options, such as an endpoint, at its end."""
    base, mark, options = place.partition("?") if is_uri(place) else (place, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{options}"


def is_in_working_dir(path: str | Path) -> bool:
    return _WORKING_DIR in Path(path).absolute().parts


def find_relative(path: str | os.PathLike[str]) -> Path:
    """Ray Train moves its workers into a folder of its own, so a relative path is also tried where they started."""
    if not compat.in_train_worker() or Path(path).exists():
        return Path(path)
    starts = [*filter(is_in_working_dir, sys.path), os.environ.get("PWD", ".")]
    return next((found for start in starts if (found := Path(start, path)).exists()), Path(path))


def resolve(uri: str) -> tuple[Any, str]:
    quoted = with_quoted_credentials(uri)
    with reaching(uri):
        filesystem, path = pa.fs.FileSystem.from_uri(quoted) if is_uri(uri) else (pa.fs.LocalFileSystem(), uri)
    return retrying(filesystem), path.rstrip("/")


class Folder(NamedTuple):
    """A folder on a disk or in a store."""

    filesystem: Any
    path: str
    place: str | None  # its full path or its URI. None if only the file system knows the way

    @staticmethod
    def at(place: str | Path) -> "Folder":
        place = str(place) if is_uri(place) else os.path.abspath(place)
        return Folder(*resolve(place), place)

    @property
    def public_place(self) -> str | None:
        """The place as it may be stored."""
        return self.place and without_credentials(self.place)

    def below(self, name: str) -> "Folder":
        return Folder(self.filesystem, f"{self.path}/{name}", self.place and join(self.place, name))

    def parents(self) -> list["Folder"]:
        """Returns the two folders above this one. If it is one of Ray's checkpoints, one of them is its run's."""
        paths = [str(each) for each in PurePosixPath(self.path).parents if each.name][:2]
        return [Folder(self.filesystem, path, self._place_above(levels)) for levels, path in enumerate(paths, 1)]

    def _place_above(self, levels: int) -> str | None:
        if self.place is None:
            return None
        base, mark, options = self.place.partition("?") if is_uri(self.place) else (self.place, "", "")
        return f"{base.rstrip('/').rsplit('/', levels)[0]}{mark}{options}"


def link(source: Path, target: Path) -> None:
    """A hard link, which costs nothing, and keeps the file even if its folder is rotated away."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # a bucket that is mounted as a folder has no links
        shutil.copyfile(source, target)


def remove_folder(uri: str) -> None:
    filesystem, path = resolve(uri)
    with reaching(uri):
        filesystem.delete_dir_contents(path, missing_dir_ok=True)


def manifest_in(filesystem: Any, folder: str, name: str = manifests.NAME) -> Manifest | None:
    data = read_if_there(filesystem, path := f"{folder}/{name}")
    return None if data is None else Manifest.parse(data, path)


def read_if_there(filesystem: Any, path: str) -> bytes | None:
    filesystem = retrying(filesystem)
    with reaching(path):
        if not filesystem.get_file_info(path).is_file:
            return None
        with filesystem.open_input_stream(path) as file:
            return file.read()


def manifest_at(place: str | Path, name: str = manifests.NAME) -> Manifest | None:
    """Returns the one in a folder or at a URI."""
    return manifest_in(*resolve(str(place)), name)


def latest_start(output_dir: str | Path) -> Manifest | None:
    return manifest_at(output_dir, manifests.START_NAME)


def latest_stored(
    uri: str, output_dir: str | None = None, start: Manifest | None = None
) -> tuple[Manifest, str] | None:
    """The latest whole checkpoint at or below `uri`, with its own URI. An upload may have been cut short.

    `output_dir` keeps to the checkpoints of the runs that had that folder, or one of that name.
    `start` is the latest of their starts.
    """
    try:
        with reaching(uri):
            return latest_of(whole_checkpoints(uri, output_dir), start)
    except OSError as error:
        raise InputError(f"{uri} cannot be read: {error}. Check the address and this node's credentials.") from error


def whole_checkpoints(uri: str, output_dir: str | None = None) -> Iterator[tuple[Manifest, str]]:
    filesystem, root = resolve(uri)
    entries = filesystem.get_file_info(pa.fs.FileSelector(root, allow_not_found=True, recursive=True))
    sizes = {each.path: each.size for each in entries if each.is_file}
    for folder in sorted(PurePosixPath(path).parent for path in sizes if path.endswith(f"/{manifests.NAME}")):
        below = str(folder)[len(root) + 1 :]
        try:
            manifest = None if EARLIER in below else manifest_in(filesystem, str(folder))
        except DamagedManifestError:
            continue
        if manifest is None or manifest.files is None:
            continue
        if output_dir not in (None, manifest.output_dir, PurePosixPath(manifest.output_dir).name):
            continue
        if all(sizes.get(f"{folder}/{name}") == size for name, size in manifest.files.items()):
            yield manifest, join(uri, below)


def holds_a_model(names: Iterable[str]) -> bool:
    """Whether the files of a folder, which have these names, include a model's or an adapter's weights."""
    return any(re.fullmatch(r"(adapter_|pytorch_)?model(-.*)?\.(safetensors|bin)", name) for name in names)


def names_in(place: str) -> list[str]:
    filesystem, folder = resolve(place)
    with reaching(place):
        return [each.base_name for each in filesystem.get_file_info(pa.fs.FileSelector(folder, allow_not_found=True))]


def upload(folder: Path, uri: str) -> None:
    copy_files(folder, _results(folder), *resolve(uri))


def _results(folder: Path) -> list[str]:
    """The names of all files but those of checkpoints, which have their own way up."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if not name.startswith(("checkpoint-", ".", "_raysplit-upload-", EARLIER))]


def copy_files(folder: Path, names: Iterable[str], filesystem: Any, root: str) -> None:
    """Copies the files of these names below `folder` to the same names below `root`."""
    filesystem = retrying(filesystem)
    with reaching(root):
        for name in names:
            if filesystem.type_name != "s3":  # where a folder is only the start of a name
                filesystem.create_dir(str(PurePosixPath(root, name).parent))
            pa.fs.copy_files(str(folder / name), f"{root}/{name}", destination_filesystem=filesystem)


def check_from_driver(place: str) -> None:
    try:
        filesystem, root = resolve(place)
        filesystem.create_dir(root)
        filesystem.open_output_stream(probe := f"{root}/.raysplit-driver").close()
        filesystem.delete_file(probe)
    except (OSError, ValueError) as error:
        raise InputError(f"{place} cannot be written to: {error}. Check the path, and the credentials.") from error


def check_run_storage() -> None:
    """On a Ray Train worker. Ray itself would find out only at the first upload."""
    import ray.train

    context = ray.train.get_context()
    storage = context.get_storage()
    filesystem = retrying(storage.storage_filesystem)
    folder = storage.experiment_fs_path
    fix = "Give a storage_path that every node can read and write, such as s3://... or a shared disk."
    try:
        with reaching(folder):
            filesystem.open_output_stream(probe := f"{folder}/.raysplit-{context.get_world_rank()}").close()
            filesystem.delete_file(probe)
            compat.check_storage_marker(storage)
    except StoreError:
        raise
    except (RuntimeError, FileNotFoundError) as error:
        raise InputError(f"A worker does not see the driver's files in storage_path ({folder}). {fix}") from error
    except OSError as error:
        raise InputError(f"A worker cannot write to storage_path ({folder}): {error}. {fix}") from error


def keep_with_the_run(folder: Path) -> None:
    """On a worker, a relative folder lies in Ray's session folder, which nobody would find and which does not last."""
    if folder.is_absolute() or not compat.in_train_worker():
        return
    import ray.train

    storage = ray.train.get_context().get_storage()
    if Path.cwd() == Path(storage.local_working_directory).resolve() or is_in_working_dir(folder):
        copy_files(
            folder, _results(folder), storage.storage_filesystem, kept := f"{storage.experiment_fs_path}/{folder.name}"
        )
        logging.getLogger("raysplit").warning(
            "%s is a relative path, which on a worker leads into Ray's temporary folder. So the model is also saved in "
            "storage_path, as %s.",
            folder,
            kept,
        )
