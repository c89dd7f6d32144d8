"""The quicker ways on the trainer's path give what the libraries' own give."""

import pickle

import pyarrow as pa
import transformers as hf
import trl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

import raysplit
from raysplit.hf.trl.plain_tokenizer import for_ids_alone
from tests.helpers import tiny

TOKENIZER = tiny.tokenizer()
TOKENIZER.backend_tokenizer.post_processor = TemplateProcessing("<mask> $A", special_tokens=[("<mask>", 2)])


@given(st.text() | st.just("a <eos> b"), st.booleans())
def test_the_stand_in_gives_the_tokenizers_ids_whatever_an_earlier_call_has_left(text, is_disturbed):
    stand_in = for_ids_alone(TOKENIZER)
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]
    wanted = TOKENIZER(text)["input_ids"]
    if is_disturbed:
        TOKENIZER("abc", truncation=True, padding="max_length", max_length=2, split_special_tokens=True)
    assert stand_in is not TOKENIZER and stand_in(text=text)["input_ids"] == wanted
    assert stand_in.apply_chat_template(chat)["input_ids"] == TOKENIZER.apply_chat_template(chat)["input_ids"]
    masked = {"return_assistant_tokens_mask": True}
    assert stand_in.apply_chat_template(chat, **masked) == TOKENIZER.apply_chat_template(chat, **masked)


def test_a_tokenizer_with_code_of_its_own_gets_no_stand_in():
    class Shouting(hf.PreTrainedTokenizerFast):
        def __call__(self, text, **settings):
            return super().__call__(text.upper(), **settings)

    shouting = Shouting(tokenizer_object=TOKENIZER.backend_tokenizer)
    assert for_ids_alone(shouting) is shouting
    assert pickle.loads(pickle.dumps(for_ids_alone(TOKENIZER)))("a")["input_ids"] == TOKENIZER("a")["input_ids"]


def test_a_collator_of_the_users_gets_lists(kit):
    class Own(trl.trainer.sft_trainer.DataCollatorForLanguageModeling):
        def torch_call(self, rows):
            return super().torch_call([{"input_ids": row["input_ids"] + [7]} for row in rows])

    rows = raysplit.as_dataset([pa.table({"text": ["ab"]})])
    trainer = kit.ready(trl.SFTTrainer(kit.path("llama"), kit.args(trl.SFTConfig), Own(0), rows))
    (batch,) = trainer.get_train_dataloader()
    assert batch["input_ids"].tolist() == [[*tiny.tokenizer()("ab")["input_ids"], tiny.EOS, 7]]
