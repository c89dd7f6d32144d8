"""A tiny model of any causal architecture, and a check of it folded against itself unfolded."""

import contextlib

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import raysplit
from tests.helpers import tiny

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "emb_dim", "embedding_size", "hidden_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner", "d_ff", "ffn_hidden_size", "decoder_ffn_dim"), 32),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_rope_head_dim"), 8),
    **dict.fromkeys(("qk_nope_head_dim", "global_head_dim", "hidden_size_per_layer_input", "rotary_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "eos_token_id", "bos_token_id"), 1),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), tiny.VOCABULARY),
    "pad_token_id": tiny.PAD,
    "initializer_range": 0.1,
    "sliding_window": 5,  # shorter than the rows
}
DISTINCT = 14 + 5 + 9 + 2  # the tokens of `batches`, where a shared prefix counts once
_MOST_PARAMETERS = 20_000_000


def build(name, **settings):
    """Raises if the architecture cannot be made small. It has no dropout, so that two runs can be compared."""
    kind = hf.CONFIG_MAPPING[name]
    usual = kind().to_dict()
    small = {key: value for key, value in SIZES.items() if key in usual and not isinstance(usual[key], list)}
    small |= {key: 0.0 for key, value in usual.items() if "drop" in key and isinstance(value, float)}
    if "qk_rope_head_dim" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    config = kind(**small | settings)
    with torch.device("meta"):
        assert hf.AutoModelForCausalLM.from_config(config).num_parameters() < _MOST_PARAMETERS
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config)


def batches():
    """Rows that share a prefix, padded on the right and on the left."""
    drawn = torch.randint(4, tiny.VOCABULARY, (4, 14), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [drawn[0], drawn[0][:6] + drawn[1][:5], drawn[0][:6], drawn[2][:9], drawn[2][:9], drawn[3][:2]]
    for side in ("right", "left"):
        tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, tiny.PAD, side)
        mask = tokens != tiny.PAD
        labels = tokens.masked_fill(~mask | (mask.cumsum(dim=1) == 1), -100)
        yield {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


@contextlib.contextmanager
def computed_tokens(model):
    """Gives a list that gets the tokens of each call of the model's embeddings, outside probes."""
    counts, embeddings = [], model.get_input_embeddings()
    forward = embeddings.forward

    def counting(tokens):  # a hook would keep a user's own loss from being folded
        if torch.is_grad_enabled():
            counts.append(tokens.numel())
        return forward(tokens)

    embeddings.forward = counting
    yield counts
    del embeddings.forward


def trainer_of(model, folder, **settings):
    return hf.Trainer(model, tiny.arguments(hf.TrainingArguments, folder, **settings))


def losses_and_gradients(trainer):
    """Of one step on each of `batches`."""
    trainer.current_gradient_accumulation_steps = 1
    for batch in batches():
        trainer.model.zero_grad()
        loss = trainer.training_step(trainer.model, batch)
        yield loss, torch.cat([each.grad.flatten() for each in trainer.model.parameters() if each.grad is not None])


def tokens_computed_for(stock, model, folder):
    """Asserts that a prepared trainer gives the `stock` results. Returns what it computed of the first batch."""
    trainer = raysplit.prepare_trainer(trainer_of(model, folder))
    with computed_tokens(model) as counts:
        got = list(losses_and_gradients(trainer))
    for (loss, gradient), (wanted_loss, wanted) in zip(got, stock, strict=True):
        assert abs(loss - wanted_loss) < 1e-5 * wanted_loss, (loss, wanted_loss)
        assert (gradient - wanted).norm() < 1e-4 * wanted.norm(), ((gradient - wanted).norm(), wanted.norm())
    return counts[0] if counts else None
