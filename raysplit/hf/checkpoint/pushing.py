"""What a trainer may write down of its arguments, and what it may push to the Hugging Face Hub.

`Trainer` pickles its arguments beside every model. It also uploads all of `output_dir` but `_*` and `checkpoint-*`, to
a repository that is public by default.
"""

import contextlib
import glob
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import transformers.trainer

from raysplit.health.logs import warn_once
from raysplit.hf.checkpoint.resume import STATE_NAME
from raysplit.hf.train.context import TrainerMixin
from raysplit.record.folder import FOLDER as RECORD_FOLDER
from raysplit.safe_text import without_secrets

# The paths that `save_pretrained` writes for a model, an adapter, a tokenizer or a processor.
_OF_A_MODEL = re.compile(
    r"""
    (\d+_\w+/)?                                   # sentence-transformers has a folder for each module
    (   README\.md
      | (adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?
      | ((adapter|generation|tokenizer|processor|preprocessor|video_preprocessor|sentence_bert)_)?config\.json
      | (tokenizer|special_tokens_map|added_tokens|chat_template|modules|config_sentence_transformers)\.json
      | (chat_template|additional_chat_templates/\w+)\.jinja
      | (modeling|configuration|tokenization|processing|image_processing|feature_extraction)_\w+\.py
    )
    """,
    re.VERBOSE,
)


def model_files(folder: Path, processing_class: Any) -> list[str]:
    """Returns the paths below `folder` that belong to the model. Nothing else is pushed."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    vocabulary = getattr(tokenizer, "vocab_files_names", {}).values()
    paths = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
    return [path for path in paths if path in vocabulary or _OF_A_MODEL.fullmatch(path)]


@contextlib.contextmanager
def hiding_secrets(args: Any, keep: Container[str] = ()) -> Iterator[None]:
    """Inside, the training arguments hold no token or password, other than those named in `keep`."""
    given = {name: value for name, value in vars(args).items() if isinstance(value, str | list | dict)}
    hidden = {name: value for name, value in without_secrets(given).items() if value != given[name]}
    hidden = {name: value for name, value in hidden.items() if name not in keep}
    vars(args).update(hidden)
    try:
        yield
    finally:
        vars(args).update({name: given[name] for name in hidden})


class _ModelOnlyApi:
    """Stands in for the Hub's client, and limits what `upload_folder` sends."""

    def __init__(self, api: Any, processing_class: Any, token: str | None) -> None:
        self._api = api
        self._processing_class = processing_class
        self._token = token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._api, name)

    def upload_folder(self, *, folder_path: str, token: str | None = None, **keywords: Any) -> Any:
        if keywords.get("path_in_repo"):  # a whole checkpoint, which `hub_strategy` has asked for
            keywords["ignore_patterns"] = [f"{RECORD_FOLDER}/*"]
        else:
            files = model_files(Path(folder_path), self._processing_class)
            keywords["allow_patterns"] = list(map(glob.escape, files))
        return self._api.upload_folder(folder_path=folder_path, token=token or self._token, **keywords)


class Pushing(TrainerMixin):
    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        with self._limiting_uploads():
            return super().push_to_hub(*arguments, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.raysplit.in_checkpoint:  # it is pushed once it has its manifest
            return
        with self.raysplit.at("pushing to the Hub").working(), self._limiting_uploads(), hiding_secrets(self.args):
            super()._push_from_checkpoint(checkpoint_folder)

    def _save(self, *arguments: Any, **keywords: Any) -> None:
        with hiding_secrets(self.args):
            super()._save(*arguments, **keywords)

    @contextlib.contextmanager
    def _limiting_uploads(self) -> Iterator[None]:
        make_api = transformers.trainer.hf_api
        token = self.args.hub_token
        transformers.trainer.hf_api = lambda: _ModelOnlyApi(make_api(), self.processing_class, token)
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
