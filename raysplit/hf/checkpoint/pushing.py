"""What a trainer may write down of its arguments, and what it may push to the Hugging Face Hub.

`Trainer` pickles its arguments beside every model. It also uploads all of `output_dir` but `_*` and `checkpoint-*`, to
a repository that is public by default.
"""

import contextlib
import glob
import shutil
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.trainer import TRAINING_ARGS_NAME

from raysplit.cluster.reporting import list_files
from raysplit.health.logs import warn_once
from raysplit.hf.checkpoint.resume import STATE_NAME
from raysplit.hf.replacing import replacing
from raysplit.hf.train.context import TrainerMixin
from raysplit.record.folder import FOLDER as RECORD_FOLDER
from raysplit.record.parts import INDEX
from raysplit.safe_text import without_secrets

_STAGING = "_raysplit-push"
_CARD = "README.md"


@contextlib.contextmanager
def hiding_secrets(args: Any, keep: Container[str] = ()) -> Iterator[None]:
    """Inside, the training arguments hold no token or password, other than those named in `keep`."""
    given = {name: value for name, value in vars(args).items() if isinstance(value, str | list | dict)}
    hidden = {name: value for name, value in without_secrets(given).items() if value != given[name]}
    hidden = {name: value for name, value in hidden.items() if name not in keep}
    with replacing(args, **hidden):
        yield


class _ModelOnlyApi:
    """Stands in for the Hub's client, and limits what `upload_folder` sends."""

    def __init__(self, api: Any, model_files: Callable[[], list[str]], token: str | None) -> None:
        self._api = api
        self._model_files = model_files
        self._token = token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def upload_folder(self, *, folder_path: str, token: str | None = None, **keywords: Any) -> Any:
        if keywords.get("path_in_repo"):  # a whole checkpoint, which `hub_strategy` has asked for
            keywords["ignore_patterns"] = [f"{RECORD_FOLDER}/*", f"*/{INDEX}"]
        else:
            keywords["allow_patterns"] = list(map(glob.escape, [_CARD, *self._model_files()]))
        return self._api.upload_folder(folder_path=folder_path, token=token or self._token, **keywords)


class Pushing(TrainerMixin):
    """The model's files are whatever `save_model` wrote into an empty folder, but for the pickled arguments."""

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        with replacing(self.raysplit, is_pushing=True), self._limiting_uploads(lambda: self.raysplit.model_files):
            return super().push_to_hub(*arguments, **keywords)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        context = self.raysplit
        folder = Path(output_dir or self.args.output_dir)
        if context.is_pushing:
            self._save_for_a_push(folder)
            return
        is_listed = context.in_checkpoint and self.args.push_to_hub
        before = set(list_files(folder)) if is_listed else set()
        super().save_model(output_dir, _internal_call)
        if is_listed:
            context.model_files = sorted(list_files(folder).keys() - before - {TRAINING_ARGS_NAME})

    def _save_for_a_push(self, folder: Path) -> None:
        staging = folder / _STAGING
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        super().save_model(str(staging), True)
        if not self.args.should_save:
            return
        if self.processing_class is None and (folder / TOKENIZER_CONFIG_FILE).exists():  # the script has saved one
            AutoTokenizer.from_pretrained(folder).save_pretrained(staging)
        written = list_files(staging)
        for name in written:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        shutil.rmtree(staging, ignore_errors=True)
        self.raysplit.model_files = sorted(written.keys() - {TRAINING_ARGS_NAME})

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.raysplit.in_checkpoint:  # it is pushed once it has its manifest
            return

        def copied_to_output_dir() -> list[str]:
            """`Trainer` has copied only the files whose names it knows."""
            for name in self.raysplit.model_files:
                source, target = Path(checkpoint_folder, name), Path(self.args.output_dir, name)
                if not target.exists() or target.stat().st_mtime <= source.stat().st_mtime:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
            return self.raysplit.model_files

        meeting = self.raysplit.at("pushing to the Hub")
        with meeting.working(), self._limiting_uploads(copied_to_output_dir), hiding_secrets(self.args):
            super()._push_from_checkpoint(checkpoint_folder)

    def _save(self, *arguments: Any, **keywords: Any) -> None:
        with hiding_secrets(self.args):
            super()._save(*arguments, **keywords)

    @contextlib.contextmanager
    def _limiting_uploads(self, model_files: Callable[[], list[str]]) -> Iterator[None]:
        make_api = transformers.trainer.hf_api
        token = self.args.hub_token
        with (
            replacing(transformers.trainer, hf_api=lambda: _ModelOnlyApi(make_api(), model_files, token)),
            self.raysplit.comm.pulse.during("pushing to the Hub", patient=True),
        ):
            yield


def warn_of_pushed_checkpoints(args: Any) -> None:
    if args.push_to_hub and args.should_save and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        warn_once(
            f'hub_strategy="{args.hub_strategy.value}" pushes whole checkpoints. They hold the optimizer\'s state and '
            f"{STATE_NAME}, which has a hash or the id of every trained row and may hold training rows themselves. "
            'Keep the repository private (hub_private_repo=True), or use hub_strategy="every_save".'
        )
