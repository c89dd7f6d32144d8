"""Seeing to it that every rank can load the run's best checkpoint, which `Trainer` would pass over with a warning."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from raysplit.cluster import reporting, storage
from raysplit.cluster.manifest import Manifest
from raysplit.cluster.reporting import Call
from raysplit.errors import InputError
from raysplit.hf.checkpoint.folders import manifest_of
from raysplit.hf.checkpoint.resume import Resume, as_folder, rays_manifest
from raysplit.hf.train.context import TrainerMixin


def check_all_nodes_will_have_it(trainer: TrainerMixin) -> None:
    """Collective."""
    args, context = trainer.args, trainer.raysplit
    if args.save_on_each_node or context.comm.world == 1:
        return
    meeting = context.at("checking output_dir")
    probe = Path(args.output_dir, f".raysplit-{meeting.gather_json(uuid.uuid4().hex)[0]}")
    with meeting.fail_together():
        if meeting.rank == 0:
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
    is_shared = all(meeting.gather_json(probe.exists()))
    probe.unlink(missing_ok=True)
    if not is_shared:
        raise InputError(
            "With load_best_model_at_end, every node must have the best checkpoint, and the nodes do not share "
            "output_dir. Set save_on_each_node=True, or put output_dir on a shared disk."
        )


def fetch(trainer: TrainerMixin, resume: Resume, call: Call) -> str | None:
    """Collective. Brings the best checkpoint from before a resume into `output_dir`, and returns its path there."""
    args, context = trainer.args, trainer.raysplit
    if not (named := json.loads((resume.original / TRAINER_STATE_NAME).read_bytes()).get("best_model_checkpoint")):
        return None
    target = Path(args.output_dir, Path(named).name)
    step = int(target.name.rpartition("-")[2])

    def is_it(found: Manifest | None) -> bool:
        is_of_the_run = found is not None and found.step == step and found.run in (None, resume.manifest.run)
        return found is not None and is_of_the_run and not found.is_abandoned_by(resume.manifest)

    def copies(stack: contextlib.ExitStack) -> Iterator[Path]:
        yield from (resume.original, resume.original.parent / target.name, Path(named))
        for each in call.earlier:
            if is_it(rays_manifest(each)):
                yield as_folder(each, stack) / reporting.FOLDER
        if storage.is_uri(resume.source):
            import ray.train

            for found, uri in storage.whole_checkpoints(resume.source):
                if is_it(found):
                    yield as_folder(ray.train.Checkpoint(uri), stack)

    def bring() -> None:
        with contextlib.ExitStack() as stack:
            if (source := next((each for each in copies(stack) if is_it(manifest_of(each))), None)) is None:
                raise InputError(
                    f"The run's best model so far is in {target.name}, which is gone, so load_best_model_at_end would "
                    f"end with another. Copy it to {target}, or set load_best_model_at_end=False. Ray keeps the best "
                    "one if CheckpointConfig has its checkpoint_score_attribute."
                )
            shutil.rmtree(target, ignore_errors=True)
            for name in reporting.list_files(source):
                storage.link(source / name, target / name)

    for is_my_turn in (context.comm.rank == 0, args.local_process_index == 0):  # all nodes may share the folder
        is_needed = is_my_turn and not is_it(manifest_of(target))
        context.at("fetching the best checkpoint").transfer(bring if is_needed else lambda: None)
    return str(target)
