"""Checkpoints of a model that was sharded with FSDP2 as it loaded. `Trainer` saves its weights, and cannot resume it.

The file holds whole tensors, so any number of workers can load it. Rank 0 needs the memory for them.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.checkpoint import state_dict as whole
from transformers.trainer import SCHEDULER_NAME

from raysplit.core.errors import InputError
from raysplit.hf.checkpoint import load_versioned
from raysplit.hf.context import TrainerMixin

SHARDED_NAME = "raysplit_sharded.pt"
VERSION = 1
_GATHERED = whole.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
_SCATTERED = whole.StateDictOptions(full_state_dict=True, strict=False)


class Sharded(TrainerMixin):
    def _torch_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        weights, optimizer = whole.get_state_dict(self.model, self._torch_optimizer(), options=_GATHERED)
        if self.is_world_process_zero():
            torch.save({"version": VERSION, "model": weights, "optimizer": optimizer}, Path(output_dir, SHARDED_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        with self.raysplit.comm.fail_together("loading the weights", self.raysplit.timeout):
            saved = load_versioned(folder / SHARDED_NAME, VERSION, mmap=True)
            weights = dict(saved["model"]) if saved else {}
            for path in () if saved else folder.glob("*.safetensors"):  # it was saved with `save_only_model`
                weights |= safetensors.torch.load_file(path)
            trained = {name for name, each in self.model.named_parameters() if each.requires_grad}
            if missing := sorted(trained - weights.keys()):
                raise InputError(f"{folder} has no weights named {missing[0]}. Resume from a checkpoint of this model.")
        whole.set_model_state_dict(self.model, weights, options=_SCATTERED)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and (saved := load_versioned(Path(checkpoint, SHARDED_NAME), VERSION, mmap=True)):
            whole.set_optimizer_state_dict(self.model, self._torch_optimizer(), saved["optimizer"], options=_SCATTERED)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
