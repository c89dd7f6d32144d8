"""Models small enough to train in a test, and a tokenizer that needs no download."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content }};{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PAD, EOS, VOCABULARY = 0, 1, 260
_HAS_THE_NEW_NAME = hasattr(hf.TrainingArguments, "activation_checkpointing")
NO_CHECKPOINTING = {"activation_checkpointing" if _HAS_THE_NEW_NAME else "gradient_checkpointing": False}


def tokenizer():
    """One token for each byte."""
    tokens = ["<pad>", "<eos>", "<mask>", "<unused>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>", chat_template=CHAT_TEMPLATE
    )


def save_models(folder):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = {**ids, **sizes, "bos_token_id": None, "initializer_range": 0.1}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    gpt2 = {"n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    torch.manual_seed(0)
    made = {
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**llama)),
        "reward": hf.LlamaForSequenceClassification(hf.LlamaConfig(**llama, num_labels=1)),
        "bert": hf.BertForSequenceClassification(hf.BertConfig(**ids, **sizes, **no_dropout, num_labels=3)),
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**ids, **gpt2, bos_token_id=EOS)),
        "t5": hf.T5ForConditionalGeneration(hf.T5Config(**ids, **t5, decoder_start_token_id=PAD)),
        "bloom": hf.BloomForCausalLM(hf.BloomConfig(**ids, hidden_size=32, n_layer=1, n_head=2)),
        "teacher": hf.LlamaForCausalLM(hf.LlamaConfig(**llama)),
    }
    for name, model in made.items():
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    return folder


def texts(count, shortest=2, longest=40, seed=0):
    """Distinct texts whose lengths run from the shortest to the longest."""
    rng = random.Random(seed)
    lengths = [shortest + (longest - shortest) * index // max(1, count - 1) for index in range(count)]
    rng.shuffle(lengths)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length)) for length in lengths]


def zero(stage, **settings):
    """A DeepSpeed config under which even a tiny model is sharded."""
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": "auto",
            "allgather_bucket_size": 100_000,
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
            **settings,
        },
    }


def arguments(kind, output_dir, **settings):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    exact = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    return kind(str(output_dir), **{**quiet, **exact, **NO_CHECKPOINTING, **settings})


def weights(model):
    """Whole copies, also of a sharded model, where this is a collective."""
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    parameters = dict(model.named_parameters())
    if any(hasattr(each, "full_tensor") for each in parameters.values()):
        return {name: each.detach().full_tensor() for name, each in parameters.items()}
    if any(
        getattr(each, "ds_tensor_model_parallel", False) or hasattr(each, "gather_params")
        for each in parameters.values()
    ):
        from deepspeed.module_inject.layers import GatherReplacedLayerParams

        found = {}
        for prefix, module in model.named_modules():
            with GatherReplacedLayerParams(list(module.parameters(recurse=False)), module):
                found |= {
                    f"{prefix}.{name}": each.detach().clone() for name, each in module.named_parameters(recurse=False)
                }
        return found
    if not (is_deepspeed_zero3_enabled() and any(hasattr(each, "ds_id") for each in parameters.values())):
        return {name: each.detach().clone() for name, each in parameters.items()}
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(parameters.values())):
        return {name: each.detach().clone() for name, each in parameters.items()}


def distance(one, other):
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)
