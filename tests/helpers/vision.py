"""A tiny vision-language model, and chats with pictures embedded in them."""

import datasets
import numpy as np
import torch
import transformers as hf
import trl
from PIL import Image

from tests.helpers import tiny
from tests.helpers.trainers import TEXTS, outcome

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
)


def photo(row):
    return Image.fromarray(np.random.default_rng(row).integers(0, 256, (9 + row // 4 % 3, 12, 3), np.uint8))


def chats():
    rows = [
        {
            "messages": [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": text}],
            "images": [photo(number + extra) for extra in range(1 + number % 2)],
        }
        for number, text in enumerate(TEXTS)
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def trained(kit, data):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = hf.LlavaProcessor(pictures, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=hf.LlamaConfig(**sizes, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    model, args = hf.LlavaForConditionalGeneration(config), kit.args(trl.SFTConfig)
    return outcome(kit.ready(trl.SFTTrainer(model, args, None, data, data, processor)))
