"""Deciding what a source's rows are known by after a resume, where Ray Data's steps lie between it and its files."""

from raysplit.cluster.shard import ShardFacts
from raysplit.errors import InputError, name_source
from raysplit.health.logs import logger
from raysplit.stream.resume.position import NOT_FOLLOWED, SourcePosition


def followed_steps(name: str, facts: ShardFacts, at: SourcePosition, id_column: str | None, rank: int) -> str:
    """Returns the source's `ray_steps` from now on. A pass that has begun keeps the kind of keys that it has."""
    today = facts.followed_steps
    if not at.has_keys or at.ray_steps == today:
        return today
    had_envelopes = at.ray_steps not in ("", NOT_FOLLOWED)
    if not had_envelopes and (at.ray_steps == NOT_FOLLOWED or id_column):
        return NOT_FOLLOWED
    if not today and id_column:
        raise InputError(
            f"The rows of {name_source(name)} were followed through Ray Data's steps, and now they are not, so its ids "
            "do not say which were trained. Change the steps back, or start the epoch again with ignore_data_skip=True."
        )
    if rank == 0:
        logger.warning(
            "Ray Data's steps on %s have changed since the checkpoint. The new ones get the rest of the files' rows. "
            "Rows that the old ones trained or took out come again only in the next epoch.",
            name_source(name),
        )
    return today
