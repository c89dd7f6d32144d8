"""The methods of a trainer in which its batches are folded."""

from typing import Any

from accelerate.data_loader import DataLoaderShard

from raysplit.hf.train.context import TrainerMixin


class Folding(TrainerMixin):
    """It goes right in front of the trainer's own class."""

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        with self.raysplit.folds.step():
            return super().training_step(*arguments, **keywords)

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        with self.raysplit.folds.step():
            return super().prediction_step(*arguments, **keywords)

    def _prepare_input(self, data: Any) -> Any:
        sent = super()._prepare_input(data)
        self.raysplit.folds.note_sent(data, sent)
        return sent

    def get_train_dataloader(self) -> Any:
        """accelerate would send rows in memory to the device before the step has seen them."""
        loader = super().get_train_dataloader()
        if self.raysplit.folds.is_wanted and isinstance(loader, DataLoaderShard):
            loader.device = None
        return loader
