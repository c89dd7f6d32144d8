"""Checkpoints of a model that was sharded with FSDP2 as it loaded. `Trainer` cannot resume one.

Each rank saves its own shards with `torch.distributed.checkpoint`, and any number of ranks can load them. They are
stored as safetensors, because that package's own format keeps its index in a pickle.
"""

import copy
import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.trainer import SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from raysplit.errors import InputError
from raysplit.hf.checkpoint.intact import SHARDED_NAME
from raysplit.hf.checkpoint.resume import load_versioned
from raysplit.hf.replacing import replacing
from raysplit.hf.train.context import TrainerMixin

VERSION = 2
SHARDS = "raysplit_shards"  # a folder, beside the file that lists what it holds

_FILE_BYTES = 2 << 30
_LAYER = re.compile(r"(?<=\d)\..*")  # what follows a layer's number in a tensor's name
_BY_RANK = states.StateDictOptions(ignore_frozen_params=True, strict=False)
_WHOLE = states.StateDictOptions(full_state_dict=True, strict=False)


class Sharded(TrainerMixin):
    def _torch_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """A push sends what is on rank 0's disk, and an adapter is small, so those are gathered as `Trainer` does."""
        model = self.model
        if not self.raysplit.in_checkpoint or self.args.push_to_hub or not isinstance(model, PreTrainedModel):
            return super()._save(output_dir, state_dict)
        with replacing(model, gather_sharded_state_dict_for_save=lambda *_, **__: {}):
            super()._save(output_dir)  # the config, the tokenizer and the arguments
        return _save_in_turns(model, Path(str(output_dir)), self.args.process_index, self.args.world_size)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        weights, optimizer = states.get_state_dict(self.model, self._torch_optimizer(), options=_BY_RANK)
        tensors = _named("model", weights) | _optimizer_tensors(optimizer)
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(f"{output_dir}/{SHARDS}", save_distributed=True))
        if self.is_world_process_zero():
            rest = {
                name: {key: value for key, value in own.items() if not torch.is_tensor(value)}
                for name, own in optimizer["state"].items()
            }
            index = {"version": VERSION, "sizes": {name: each.numel() for name, each in tensors.items()}}
            torch.save({**index, "optimizer": {**optimizer, "state": rest}}, Path(output_dir, SHARDED_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        with self.raysplit.at("loading the weights").fail_together():
            saved = load_versioned(folder / SHARDED_NAME, VERSION, mmap=True)
            if by_rank := bool(saved and saved["version"] > 1):
                assert saved is not None
                _check_shards(folder, saved["sizes"])
                weights = states.get_model_state_dict(self.model, options=_BY_RANK)
                weights = {name: each for name, each in weights.items() if f"model/{name}" in saved["sizes"]}
            else:
                weights = dict(saved["model"]) if saved else _published_weights(self.model, folder)
            trained = {name for name, each in self.model.named_parameters() if each.requires_grad}
            if missing := sorted(trained - weights.keys()):
                raise InputError(f"{folder} has no weights named {missing[0]}. Resume from a checkpoint of this model.")
        if by_rank:
            _load_shards(folder, _named("model", weights))
        states.set_model_state_dict(self.model, weights, options=_BY_RANK if by_rank else _WHOLE)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not checkpoint or not (saved := load_versioned(Path(checkpoint, SHARDED_NAME), VERSION, mmap=True)):
            return
        optimizer = saved["optimizer"]
        by_rank = saved["version"] > 1
        if by_rank:
            empty = states.get_optimizer_state_dict(self.model, self._torch_optimizer(), options=_BY_RANK)["state"]
            for name, own in optimizer["state"].items():
                own |= {key: each for key, each in empty[name].items() if f"{key}/{name}" in saved["sizes"]}
            _load_shards(Path(checkpoint), _optimizer_tensors(optimizer))
        options = _BY_RANK if by_rank else _WHOLE
        states.set_optimizer_state_dict(self.model, self._torch_optimizer(), optimizer, options=options)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


def _published_weights(model: Any, folder: Path) -> dict[str, Any]:
    """Returns the whole weights of a checkpoint that was saved with `save_only_model`, under the model's own names."""
    if not isinstance(model, PreTrainedModel):
        return {}
    kind: Any = next(each for each in type(model).__mro__ if not issubclass(each, FSDPModule))
    config = copy.deepcopy(model.config)
    config.distributed_config = None
    whole, loading = kind.from_pretrained(folder, config=config, dtype=model.dtype, output_loading_info=True)
    return {name: each for name, each in whole.state_dict().items() if name not in loading["missing_keys"]}


def _named(prefix: str, tensors: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": each for name, each in tensors.items()}


def _optimizer_tensors(optimizer: dict[str, Any]) -> dict[str, Any]:
    by_name = optimizer["state"].items()
    return {f"{key}/{name}": each for name, own in by_name for key, each in own.items() if torch.is_tensor(each)}


def _check_shards(folder: Path, sizes: dict[str, int]) -> None:
    """The reader would leave a part that no file holds as it was."""
    found = dcp.HuggingFaceStorageReader(str(folder / SHARDS)).read_metadata() if (folder / SHARDS).is_dir() else None
    chunks = {name: each.chunks for name, each in found.state_dict_metadata.items()} if found else {}
    for name, size in sizes.items():
        if sum(chunk.sizes.numel() for chunk in chunks.get(name, ())) != size:
            raise InputError(
                f"{folder / SHARDS} lacks a rank's file: part of {name} is missing. Each node has only its own, so "
                "resume from Ray's copy of the checkpoint, or from a folder that all nodes share."
            )


def _load_shards(folder: Path, tensors: dict[str, Any]) -> None:
    if tensors:
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder / SHARDS)))


def _save_in_turns(model: Any, folder: Path, rank: int, world: int) -> None:
    """Collective. Writes the weights as `from_pretrained` reads them, with the ranks taking a file each in turn."""
    own_names = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()  # a tied weight has one
    weights = {name: each for name, each in model.state_dict().items() if name in own_names}
    size = sum(each.nbytes for each in weights.values())
    files = _in_files(weights, min(_FILE_BYTES, -(-size // world)))
    file_of: dict[str, str] = {}
    for number, names in enumerate(files):
        is_mine = number % world == rank
        mine = {}
        for name in names:
            whole = weights[name].full_tensor() if isinstance(weights[name], DTensor) else weights[name]
            if is_mine:
                mine[name] = whole.cpu()
        if is_mine:
            # In memory some models, such as those with experts, have other tensors than they are published with.
            published = {name: each.contiguous() for name, each in revert_weight_conversion(model, mine).items()}
            file = f"model-{number + 1:05}-of-{len(files):05}.safetensors"
            safetensors.torch.save_file(published, folder / file, {"format": "pt"})
            file_of |= dict.fromkeys(published, file)
    by_rank: list[Any] = [None] * world
    dist.all_gather_object(by_rank, file_of)
    if rank == 0:
        (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
        weight_map = {name: file for own in by_rank for name, file in own.items()}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _in_files(weights: dict[str, Any], file_bytes: int) -> list[list[str]]:
    """Returns the names of each file's tensors. A layer stays in one file, since saving may join its tensors."""
    files: dict[int, list[str]] = {}
    size = 0
    for _, of_layer in groupby(weights, lambda name: _LAYER.sub("", name)):
        names = list(of_layer)
        files.setdefault(size // file_bytes, []).extend(names)
        size += sum(weights[name].nbytes for name in names)
    return list(files.values())
