"""Streams with settings that `iter_torch_batches` does not offer, as a trainer opens them."""

from dataclasses import fields

from raysplit.stream.batch.collate import TensorCollator
from raysplit.stream.batch.device import Placement
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import BatchOptions, Options, SourceOptions
from raysplit.stream.stream import Stream


def make_stream(shard, collator=None, comm=None, **settings):
    """Each setting goes to the class of options that has it."""

    def taken(kind):
        return kind(**{each.name: settings.pop(each.name) for each in fields(kind) if each.name in settings})

    batches, source = taken(BatchOptions), taken(SourceOptions)
    collator = collator or TensorCollator(None, batches.packing)
    return Stream(Inputs.of(shard, source), Options(batches=batches, **settings), collator, Placement(), comm=comm)
