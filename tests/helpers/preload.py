"""The slow imports, done once in the process that the tests' ranks fork from."""

# ruff: noqa: F401
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer
import peft
import torch._dynamo
from transformers import BertModel, GPT2Model, LlamaModel, Seq2SeqTrainer, T5Model
from trl import DPOTrainer, RewardTrainer, SFTTrainer

import tests.helpers.faults

deepspeed.ops.__compatible_ops__  # noqa: B018 (reading it probes for each operator)
