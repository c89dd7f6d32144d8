"""Streams with settings that `iter_torch_batches` does not offer, as a trainer opens them."""

from raysplit.stream.collate import TensorCollator
from raysplit.stream.device import Placement
from raysplit.stream.inputs import Inputs
from raysplit.stream.options import Options
from raysplit.stream.stream import Stream


def make_stream(shard, collator=None, comm=None, **settings):
    options = Options(**settings)
    collator = collator or TensorCollator(None, options.packing)
    return Stream(Inputs.of(shard, options), options, collator, Placement(), comm=comm)


def forecast(stream, sizes, epochs):
    return stream.current.forecast(sizes, epochs)
