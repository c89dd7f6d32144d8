"""The slow imports, done once in a process that others fork from. Ray is not among them: it reads its settings then."""

# ruff: noqa: F401
import gc
import re

import datasets
import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer
import pandas
import peft
import pyarrow.dataset
import pytest
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
from transformers import AutoTokenizer, BertModel, GPT2Model, LlamaModel, Seq2SeqTrainer, T5Model
from trl import DPOTrainer, RewardTrainer, SFTTrainer

deepspeed.ops.__compatible_ops__  # noqa: B018 (reading it probes for each operator)
re._MAXCACHE = 8192  # loading a model compiles a thousand patterns, and Python keeps 512
gc.freeze()  # or every collection in a fork walks, and so copies, all of this
