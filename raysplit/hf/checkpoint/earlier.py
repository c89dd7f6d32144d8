"""Making room for a new run in an `output_dir` that holds an earlier one."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from raysplit.cluster import compat
from raysplit.cluster import manifest as manifests
from raysplit.cluster.storage import EARLIER, holds_a_model
from raysplit.errors import InputError
from raysplit.record.folder import FOLDER as RECORD_FOLDER

_OF_TRAINING = re.compile(rf"checkpoint-\d+|{RECORD_FOLDER}|{manifests.START_NAME}")
# A new run might not overwrite these, and `from_pretrained` would then mix the two.
_OF_ITS_END = re.compile(
    r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_)?config\.json|(all|train|eval|raysplit)_results\.json|trainer_state\.json|merged"
    r"|training_args\.bin"
)
_MOST_COPIED = 64 << 20  # bytes of a file


def set_aside(trainer: Any, name: str) -> Path | None:
    """Moves an earlier run's files to a subfolder of that `name`, and returns it. The user's other files stay."""
    output_dir = Path(trainer.args.output_dir)
    names = [each.name for each in output_dir.glob("*")]
    has_trained = any(output_dir.glob("checkpoint-*")) or any(output_dir.glob(f"{RECORD_FOLDER}/*.parquet"))
    if not has_trained and not holds_a_model(names):
        return None
    moved = [each for each in names if _OF_TRAINING.fullmatch(each)]
    # The script may have just saved its tokenizer here, so such files stay too.
    copied = [each.name for each in output_dir.glob("[!._]*") if each.is_file() and each.stat().st_size < _MOST_COPIED]
    base = Path(getattr(trainer.model, "name_or_path", None) or "?").resolve()
    if base == output_dir.resolve():  # a restarted worker will need its files
        copied += [each for each in names if _OF_ITS_END.fullmatch(each) and (output_dir / each).is_file()]
    else:
        moved += filter(_OF_ITS_END.fullmatch, names)
        moved += [each.parent.name for each in output_dir.glob("*/adapter_config.json")]
    is_needed_again = getattr(trainer.model, "peft_config", None) or compat.in_train_worker()
    if is_needed_again and any(base.is_relative_to(output_dir.resolve() / each) for each in moved):
        raise InputError(
            f"The model comes from {base}, which this run would move away or overwrite, and an adapter or a restarted "
            "worker needs it there. Choose another output_dir."
        )
    target = output_dir / EARLIER / name
    for each in dict.fromkeys([*copied, *moved]):
        (target / each).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another node that shares the folder has moved it
            (shutil.move if each in moved else shutil.copyfile)(output_dir / each, target / each)
    return target
