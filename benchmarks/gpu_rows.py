"""The kinds of rows that `benchmarks.gpu` trains on. An update has 8 x 4 rows, 4 x 4 pairs or 16,384 packed tokens."""

import functools
from typing import NamedTuple

import numpy as np
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks import data

VOCABULARY = 2048
IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_TEMPLATE = "{% for turn in messages %}{{ turn.role }}\n{{ turn.content }}{{ eos_token }}{% endfor %}"
_ROWS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_length": 2048}
_PAIRS = _ROWS | {"per_device_train_batch_size": 4}


@functools.cache
def _tokenizer():
    """It is trained on GSM8K, so that a machine with no network needs no download."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    core.decoder = decoders.ByteLevel()
    settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<pad>", "<eos>"]}
    core.train_from_iterator(
        data.gsm8k_texts(), trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **settings)
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", chat_template=_TEMPLATE
    )


class Work(NamedTuple):
    method: str
    rows: list
    settings: dict

    @property
    def tokenizer(self):
        return _tokenizer()

    def tokens(self):
        """The real ones. A pair's prompt counts for each side."""
        return sum(map(self._tokens_of, self.rows))

    def _tokens_of(self, row):
        if "input_ids" in row:
            return len(row["input_ids"])
        if "messages" in row:
            return len(self.tokenizer.apply_chat_template(row["messages"])["input_ids"])
        ends = [row[name] for name in ("text", "completion", "chosen", "rejected") if name in row]
        texts = [row.get("prompt", "") + end + self.tokenizer.eos_token for end in ends]
        return sum(min(len(each), self.settings["max_length"]) for each in self.tokenizer(texts)["input_ids"])


def _problems(count, start=0):
    """Questions and answers."""
    texts = data.gsm8k_texts()
    return [texts[number % len(texts)].split("\n", 1) for number in range(start, start + count)]


def _of_lengths(lengths):
    """Some tokens are common and most are rare, so that there is something to learn."""
    rng = np.random.default_rng(0)
    rows = [{"input_ids": (2 + rng.zipf(1.1, length) % (VOCABULARY - 2)).tolist()} for length in lengths.clip(2, 2048)]
    return Work("SFT", rows, _ROWS)


def t0(updates):
    return _of_lengths(np.random.default_rng(0).choice(data.t0_lengths(), 32 * updates))


def log_normal(updates):
    """Lengths that nothing has been tuned to."""
    return _of_lengths(np.random.default_rng(0).lognormal(5.8, 0.7, 32 * updates).astype(int))


def chats(updates):
    roles = ("user", "assistant")
    turns = [
        [{"role": role, "content": text} for role, text in zip(roles, each, strict=True)]
        for each in _problems(32 * updates)
    ]
    return Work("SFT", [{"messages": each} for each in turns], _ROWS)


def shots(updates):
    """The same four examples come before each question."""
    examples = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in _problems(4, 7000))
    rows = [
        {"prompt": f"{examples}Question: {question}\nAnswer:", "completion": f" {answer}"}
        for question, answer in _problems(32 * updates)
    ]
    return Work("SFT", rows, _ROWS)


def pairs(most_examples, updates):
    """Each prompt starts with up to so many other problems."""
    count = 16 * updates
    others = ["\n".join(each) + "\n\n" for each in _problems(count * most_examples, 3000)]
    rows = []
    for number, (own, wrong) in enumerate(zip(_problems(count), _problems(count, 6000), strict=True)):
        before = others[number * most_examples :][: number % (most_examples + 1)]
        rows.append({"prompt": "".join(before) + own[0], "chosen": f" {own[1]}", "rejected": f" {wrong[1]}"})
    return Work("DPO", rows, _PAIRS)


def packs(length, updates):
    rows, tokens = [], 0
    for each in _problems(200 * updates):
        text = "\n".join(each)
        tokens += len(_tokenizer().encode(text)) + 1
        if tokens > 0.98 * 16384 * updates:  # so that both packers make so many updates
            break
        rows.append({"text": text})
    return Work("SFT", rows, {"packing": True, "max_length": length, "per_device_train_batch_size": 16384 // length})


KINDS = {
    "t0": t0,
    "log-normal": log_normal,
    "chats": chats,
    "shots": shots,
    "long-pairs": functools.partial(pairs, 6),
    "short-pairs": functools.partial(pairs, 0),
    "packs-8192": functools.partial(packs, 8192),
    "packs-2048": functools.partial(packs, 2048),
}
