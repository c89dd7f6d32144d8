"""Seeing from inside a model which documents send it a gradient."""

from dataclasses import dataclass

import transformers as hf

from tests.helpers import tiny


@dataclass
class Trained:
    update: int
    epoch: int
    texts: list


def watch_gradients(trainer, on_batch=None):
    """Fills the list that it returns with an entry for each backward pass."""
    found, given, tokenizer = [], [], tiny.tokenizer()

    def before_the_fold(module, arguments, keywords):
        given[:] = [arguments[0] if arguments else keywords["input_ids"]]

    def on_forward(module, arguments, outputs):
        if not (output := outputs.last_hidden_state).requires_grad:
            return
        ids, place = given[0].flatten(), (trainer.state.global_step + 1, int(trainer.state.epoch or 0))

        def on_backward(gradient):
            reached = gradient.abs().sum(-1).flatten() > 0
            ends = (ids == tiny.EOS).nonzero().flatten() + 1
            documents = zip(ids.tensor_split(ends), reached.tensor_split(ends), strict=True)
            texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens, got in documents if got.any()]
            found.append(Trained(*place, texts))
            if on_batch:
                on_batch(found[-1])

        output.register_hook(on_backward)

    decoder = next(each for each in trainer.model.modules() if hasattr(each, "embed_tokens"))
    decoder.register_forward_pre_hook(before_the_fold, with_kwargs=True)
    decoder.register_forward_hook(on_forward)
    return found


def watch_collator(trainer):
    """Fills the list that it returns with the rows of each batch, from the start of training on."""
    collate, batches = trainer.data_collator, []

    class PastTheTrial(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            batches.clear()

    trainer.data_collator = lambda rows: batches.append(rows) or collate(rows)
    trainer.add_callback(PastTheTrial())
    return batches
