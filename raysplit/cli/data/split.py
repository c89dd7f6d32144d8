"""`eval_fraction`: which rows are held out, and keeping to that across a resume."""

import json
from dataclasses import asdict, dataclass

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from raysplit.arrow.convert import Row
from raysplit.cli.data.layout import with_plain_newlines
from raysplit.cluster import storage
from raysplit.errors import InputError
from raysplit.hf.trl.pairs import question_of

SPLIT_NAME, _VERSION = "raysplit_split.json", 1


@dataclass(frozen=True)
class Split:
    """By a hash of the example, so that rows which differ only in a column that is not trained on stay together."""

    fraction: float
    by: str  # "prompt" keeps together all answers to one prompt that are to be compared; or "row"

    def holds_out(self, example: Row | None) -> bool:
        if not (example := with_plain_newlines(example)):
            return False
        by_prompt = self.by == "prompt" and ("chosen" in example or "label" in example)
        hashed = example if not by_prompt else question_of(example) if "chosen" in example else example["prompt"]
        return xxh3_64_intdigest(json.dumps(hashed, sort_keys=True, default=str).encode()) < self.fraction * 2**64

    def as_text(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    def of_checkpoint(self, place: str) -> "Split":
        """The split that a checkpoint's run began with. One that does not say was split by row."""
        filesystem, root = storage.resolve(place)
        for path in (f"{root}/{SPLIT_NAME}", f"{root}/checkpoint/{SPLIT_NAME}"):
            if filesystem.get_file_info(path).type == pa.fs.FileType.File:
                with filesystem.open_input_stream(path) as file:
                    stored = json.loads(file.read())
                if stored["version"] > _VERSION:
                    raise InputError(f"{path} has format version {stored['version']}. Upgrade raysplit.")
                return Split(stored["fraction"], stored["by"])
        return Split(self.fraction, "row")
