"""All that `hf/` may use of this folder. A test holds it to that."""

from raysplit.stream.batch.collate import NO_CACHE, Collator, Cut, TensorCollator
from raysplit.stream.batch.device import Placement
from raysplit.stream.batch.step import Span, Step
from raysplit.stream.inputs import Inputs, Part
from raysplit.stream.iterator import BatchStream, stream_behind
from raysplit.stream.mix import Mix
from raysplit.stream.options import Balance, BatchOptions, FittedSteps, Footprints, Options, SkipRules, SourceOptions
from raysplit.stream.resume.ledger_parts import FOLDER as LEDGER_FOLDER
from raysplit.stream.schedule.reading import no_data
from raysplit.stream.source.reader import Reader
from raysplit.stream.source.shard import ShardInput
from raysplit.stream.stats import Stats
from raysplit.stream.stream import Stream
from raysplit.stream.transform import HELD_BY_ANOTHER, Made, Transform, as_untraced, note_on, products_of
