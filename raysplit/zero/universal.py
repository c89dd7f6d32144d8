"""Resuming a ZeRO checkpoint on another number of workers, through DeepSpeed's universal format."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raysplit.errors import InputError
from raysplit.health.traffic import BytesMoved


def saved_world(folder: Path) -> int:
    """How many ranks saved their part of the optimizer here."""
    return len(list(folder.glob("global_step*/*zero_pp_rank_*_optim_states.pt")))


@contextlib.contextmanager
def converted(folder: Path, timeout: float) -> Iterator[Path]:
    """A temporary checkpoint that any number of ranks can load. `folder` is left as it is."""
    tag = (folder / "latest").read_text().strip()
    with tempfile.TemporaryDirectory(prefix="raysplit-universal-") as name:
        universal = Path(name)
        for path in folder.iterdir():
            if not path.name.startswith(("global_step", "latest")):
                (universal / path.name).symlink_to(path.absolute())
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        command += ["--input_folder", str(folder / tag), "--output_folder", str(universal / tag)]
        command += ["--num_extract_workers", "2", "--num_merge_workers", "2"]
        if (problem := _run(command, timeout)) is not None:
            raise InputError(
                f"{folder} was saved by {saved_world(folder)} workers, and DeepSpeed could not convert it for another "
                f"number. Resume with {saved_world(folder)} workers. {problem}"
            )
        yield universal


def _run(command: list[str], timeout: float) -> str | None:
    """What went wrong, if anything did."""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace", start_new_session=True
    ) as process:
        moved = BytesMoved()
        since = time.monotonic()
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    said = process.communicate(timeout=0.5)[1]
                    break
                since = time.monotonic() if moved.grew() else since
                if time.monotonic() - since > timeout:
                    return f"It moved no data for {timeout:g} s; if it is only slow, raise prepare_trainer's timeout."
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # its own workers too
    return f"DeepSpeed said:\n{said[-2000:]}" if process.returncode else None


def finish_loading(engine: Any, config: dict[str, Any]) -> None:
    """The checkpoints that this run saves, and may load again, are ordinary ones."""
    if config.get("checkpoint", {}).pop("load_universal", None):
        engine._config.load_universal_checkpoint = False
        _give_each_group_its_own_count(engine.optimizer)


def _give_each_group_its_own_count(optimizer: Any) -> None:
    """ZeRO-3 loads one tensor as the step count of all groups. Adam would then count each update once for each."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = copy.deepcopy(state["step"])
