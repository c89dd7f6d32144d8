"""A run's identity: the model that it began from, its data and its seed."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import torch

from raysplit.cluster.digest import digest_of_value
from raysplit.errors import InputError
from raysplit.stream.interface import Stream

Identity = dict[str, Any]  # a value of None cannot be told from any other

_FIRST_WEIGHTS = 4  # of each matrix. Rank 0 has those however the model is sharded
_FIRST_ROWS = 16
_IN_A_LAYER = re.compile(r"\.\d+\.")
_SET_BY_A_RUN = ("transformers_version", "architectures", "dtype", "use_cache")  # in a config, as it trains and saves
_WORDS = {
    "weights": "began from other weights",
    "config": "had another model config",
    "data": "had other data",
    "functions": "had other filters or steps",
    "seed": "had another seed",
    "output_dir": "had another output_dir",
}


def of_the_model(model: Any) -> Identity:
    """Call it before the model is trained."""
    config = model.config.to_diff_dict() if hasattr(getattr(model, "config", None), "to_diff_dict") else {}
    described = [type(model).__name__, repr(sorted(each for each in config.items() if each[0] not in _SET_BY_A_RUN))]
    return {"weights": digest_of_value(list(_some_weights(model))), "config": digest_of_value(described)}


def _some_weights(model: Any) -> Iterator[list[float]]:
    """Adapters and heads are left out, since they may have just been drawn at random."""
    adapters = set(getattr(model, "peft_config", None) or ())
    named = [(name, each) for name, each in model.named_parameters() if adapters.isdisjoint(name.split("."))]
    of_layers = [each for name, each in named if _IN_A_LAYER.search(name)]
    for parameter in of_layers or [each for _, each in named]:
        own = parameter.ds_tensor if hasattr(parameter, "ds_tensor") else parameter.detach()
        own = own.to_local() if hasattr(own, "to_local") else own
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 and type(own) is torch.Tensor and not own.is_meta:
            yield own.flatten()[:_FIRST_WEIGHTS].to(torch.bfloat16).tolist()


def identity_of(trainer: Any, stream: Stream | None) -> Identity:
    """Returns that of the start which is about to be made, as this rank sees it."""
    args, context = trainer.args, trainer.raysplit
    if stream:
        contents = [each.content or "" for each in stream.facts]
        data = " ".join(contents) if all(contents) else None
        filters = [each.transform and each.transform.filters for each in stream.sources.values()]
        functions = digest_of_value([filters, [each.functions for each in stream.facts]])
    else:
        data = _of_rows_in_memory(trainer.train_dataset)
        functions = ""
    own = {"data": data, "functions": functions, "seed": [args.seed, args.data_seed], "output_dir": args.output_dir}
    return context.began_from | own


def _of_rows_in_memory(rows: Any) -> str | None:
    if isinstance(rows, datasets.Dataset):
        return digest_of_value([len(rows), repr(rows.with_format("arrow")[:_FIRST_ROWS].to_pylist())])
    if isinstance(rows, list | tuple):
        return digest_of_value([len(rows), repr(list(itertools.islice(rows, _FIRST_ROWS)))])
    return None


def sign_of_another_run(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """Returns a few words on why the two may not be one run."""
    if not stored:
        return "does not say which model and data it had"
    if signs := [words for name, words in _WORDS.items() if stored[name] != given[name]]:
        return " and ".join(signs)
    return None if given["data"] else "had data that cannot be told from other data"


def check_base_model(model: Any, stored: Mapping[str, Any], given: Mapping[str, Any], source: str) -> None:
    """An adapter's checkpoint does not hold the weights that it was trained on."""
    if getattr(model, "peft_config", None) and stored and stored["weights"] != given["weights"]:
        raise InputError(
            f"{source} holds an adapter that was trained on another base model. Load the base model that its "
            "adapter_config.json names, quantised as it was then, or start a new run."
        )
