"""Seeing from inside a model which documents send it a gradient."""

from dataclasses import dataclass

from tests.helpers import tiny


@dataclass
class Trained:
    update: int
    epoch: int
    texts: list


def watch_gradients(trainer, on_batch=None):
    """Fills the list that it returns with an entry for each backward pass."""
    found, tokenizer = [], tiny.tokenizer()

    def on_forward(module, arguments, output):
        if not output.requires_grad:
            return
        ids, place = arguments[0].flatten(), (trainer.state.global_step + 1, int(trainer.state.epoch or 0))

        def on_backward(gradient):
            reached = gradient.abs().sum(-1).flatten() > 0
            ends = (ids == tiny.EOS).nonzero().flatten() + 1
            documents = zip(ids.tensor_split(ends), reached.tensor_split(ends), strict=True)
            texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens, got in documents if got.any()]
            found.append(Trained(*place, texts))
            if on_batch:
                on_batch(found[-1])

        output.register_hook(on_backward)

    trainer.model.get_input_embeddings().register_forward_hook(on_forward)
    return found
