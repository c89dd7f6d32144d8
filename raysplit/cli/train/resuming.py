"""The driver's side of `--resume`: which checkpoint it means, and the settings that the run keeps."""

from dataclasses import replace
from typing import Any

from raysplit.cli.config.job import Job
from raysplit.cli.config.reading import with_defaults
from raysplit.cluster import reporting, storage
from raysplit.cluster.manifest import Manifest, latest_of
from raysplit.errors import InputError
from raysplit.health.logs import logger
from raysplit.legacy import command_settings


def checkpoint_to_resume(job: Job) -> bool | str | None:
    """Returns what the workers are to resume from. The job has full paths.

    True leaves it to them to find the latest in `output_dir`, which the driver may not see.
    """
    from raysplit.hf.checkpoint.folders import no_checkpoint

    if not job.resume:
        _refuse_an_earlier_run(job)
    if job.resume is not True:
        return job.resume or None
    output = job.training["output_dir"]
    if latest := _latest(job):
        place, is_in_output_dir = latest
        return is_in_output_dir or place
    if storage.is_uri(output) or job.address is None:
        raise no_checkpoint(output, storage.latest_start(output), "Check --output_dir, or leave out --resume.")
    return True


def _refuse_an_earlier_run(job: Job) -> None:
    from raysplit.hf.checkpoint.folders import checkpoints_in

    output = job.training["output_dir"]
    held = None
    if not storage.is_uri(output) and (local := latest_of(checkpoints_in(output), None)):
        held = local[1].name
    elif storage.is_uri(output) and storage.is_uri(job.rays_storage):
        held = "a checkpoint" if storage.latest_stored(job.rays_storage, job.folder_name) else None
    if held:
        raise InputError(f"{output} holds {held} from an earlier run. Add --resume, or choose another --output_dir.")
    if storage.holds_a_model(storage.names_in(output)):
        raise InputError(f"{output} holds a model, which this run would overwrite. Choose another --output_dir.")


def _latest(job: Job) -> tuple[str, bool] | None:
    """Returns where the run's latest checkpoint is, and whether that is in `output_dir`, and not Ray's copy."""
    from raysplit.hf.checkpoint.folders import checkpoints_in

    output = job.training["output_dir"]
    kept = job.rays_storage
    start = storage.latest_start(output)
    local = [] if storage.is_uri(output) else [(each, (str(folder), True)) for each, folder in checkpoints_in(output)]
    # Earlier releases kept Ray's copy in `ray`.
    places = [kept] if storage.is_uri(output) or job.storage_path else [kept, storage.join(output, "ray")]
    # One storage_path may serve many runs, so only the checkpoints of this output_dir count.
    found = (storage.latest_stored(place, job.folder_name, start) for place in places)
    stored = [(each, (place, False)) for each, place in filter(None, found)]
    # A copy in a store is known to be whole, where each node's own folder may have only its part.
    latest = latest_of(stored + local if storage.is_uri(kept) else local + stored, start)
    return latest[1] if latest else None


def stored_settings(job: Job) -> dict[str, Any] | None:
    """Returns the settings that a resumed run was last told, or None if the driver cannot see its checkpoint."""
    start = storage.latest_start(job.training["output_dir"]) if job.resume is True else None
    if job.resume is True:
        place = latest[0] if (latest := _latest(job)) else None
    elif storage.is_uri(place := str(job.resume)):
        found = storage.latest_stored(place, start=storage.latest_start(place))
        place = found[1] if found else place
    if place is None:
        return None
    filesystem, root = storage.resolve(place)
    for folder in (root, f"{root}/{reporting.FOLDER}"):
        if storage.read_if_there(filesystem, f"{folder}/trainer_state.json") is not None:
            manifest = storage.manifest_in(filesystem, folder) or Manifest()
            return manifest.settings_to_keep(start) or command_settings.of(filesystem, folder, job.eval_fraction)
    return None


def keeping(job: Job, stored: dict[str, Any]) -> Job:
    """Returns the job with each `stored` setting that it has not been given."""
    kept = _arguments_to_keep(job, stored)
    job = with_defaults(replace(job, training={name: job.training[name] for name in job.typed} | kept))
    job = replace(job, kept=tuple(kept), kept_exclusions=stored.get("exclude", {}))
    if not job.global_batch_size and "gradient_accumulation_steps" not in job.typed:
        job = replace(job, global_batch_size=stored.get("global_batch_size"))
    return _with_split(job, stored.get("split"))


def _arguments_to_keep(job: Job, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns those that differ from what the job would have by default."""
    from raysplit.hf.checkpoint.settings import BATCH, PACKING, RATES, SCHEDULE

    usual = job.trl_class("Config")
    names = [name for name in (*RATES, *SCHEDULE, *PACKING, *BATCH) if hasattr(usual, name) and name in stored]
    kept = {name: stored[name] for name in names if name not in job.typed}
    if job.global_batch_size:  # raysplit chooses the accumulation
        kept.pop("gradient_accumulation_steps", None)
    strategy = kept.pop("packing_strategy", None)  # where none is named, the data decides
    kept = {name: each for name, each in kept.items() if each != job.training.get(name, getattr(usual, name))}
    if strategy and (job.training | kept).get("packing") and not stored.get("chooses_packing"):
        kept["packing_strategy"] = strategy
    return kept


def _with_split(job: Job, split: dict[str, Any] | None) -> Job:
    """With another split, a resumed run would train on rows that were held out, or evaluate on trained ones."""
    from raysplit.hf.checkpoint.settings import another_split

    if split is None and job.split:
        raise InputError(another_split(None))
    if split is None:
        return job
    if job.eval_data or job.dataset_test_split:
        raise InputError("The run holds out rows with eval_fraction, and keeps to that. Name no others to evaluate on.")
    if job.split and split["fraction"] != job.eval_fraction:
        said = "The run keeps the split that it began with: eval_fraction %g, by %s."
        logger.warning(said, split["fraction"], split["by"])
    return replace(job, eval_fraction=split["fraction"], kept_split_by=split["by"])
