"""What a push to the Hugging Face Hub may hold.

`Trainer` uploads all of `output_dir` but `_*` and `checkpoint-*`, to a repository that is public by default.
"""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers.trainer import TRAINING_ARGS_NAME

from raysplit.cluster import storage
from raysplit.cluster.storage import CONFIG_NAME
from raysplit.health.logs import warn_once
from raysplit.hf.checkpoint.resume import STATE_NAME
from raysplit.hf.train.context import TrainerMixin
from raysplit.record.folder import FOLDER as RECORD_FOLDER

# A folder with one of these holds a checkpoint, or is that of a Ray Train run, where one may arrive at any time.
_MARKS = {STATE_NAME, storage.MANIFEST, ".validate_storage_marker", "checkpoint_manager_snapshot.json"}


def private_patterns(folder: str, args: Any) -> list[str]:
    """The patterns of what lies below `folder` and holds rows, optimizer state or credentials."""
    patterns = [CONFIG_NAME, "*raysplit-upload-*", f"*{RECORD_FOLDER}*"]
    for inner, _, names in os.walk(folder):
        if _MARKS.intersection(names) and not os.path.samefile(inner, folder):
            patterns.append(f"{glob.escape(Path(inner).relative_to(folder).as_posix())}/*")
    if args.hub_token or storage.is_uri(args.resume_from_checkpoint):  # the file is a pickle of all the arguments
        patterns.append(TRAINING_ARGS_NAME)
    return patterns


class _FilteringApi:
    """The Hub's client, whose uploads leave out what is private."""

    def __init__(self, api: Any, args: Any) -> None:
        self._api, self._args = api, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def upload_folder(self, *, folder_path: str, ignore_patterns: Any = None, **keywords: Any) -> Any:
        ignored = [*(ignore_patterns or ()), *private_patterns(folder_path, self._args)]
        return self._api.upload_folder(folder_path=folder_path, ignore_patterns=ignored, **keywords)


class Pushing(TrainerMixin):
    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        with self._filtering_uploads():
            return super().push_to_hub(*arguments, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with self.raysplit.at("pushing to the Hub").working(), self._filtering_uploads():
            super()._push_from_checkpoint(checkpoint_folder)

    @contextlib.contextmanager
    def _filtering_uploads(self) -> Iterator[None]:
        make_api = transformers.trainer.hf_api
        transformers.trainer.hf_api = lambda: _FilteringApi(make_api(), self.args)
        try:
            with self.raysplit.comm.pulse.during("pushing to the Hub", patient=True):
                yield
        finally:
            transformers.trainer.hf_api = make_api


def warn_of_pushed_checkpoints(args: Any) -> None:
    if args.push_to_hub and args.should_save and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        warn_once(
            f'hub_strategy="{args.hub_strategy.value}" pushes whole checkpoints. They hold the optimizer\'s state and '
            f"{STATE_NAME}, which has a hash or the id of every trained row and may hold training rows themselves. "
            'Keep the repository private (hub_private_repo=True), or use hub_strategy="every_save".'
        )
