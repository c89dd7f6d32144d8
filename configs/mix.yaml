# raysplit train configs/mix.yaml, in a folder that has these files
# Any field of trl.ModelConfig and trl.SFTConfig can go here, and flags override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: raysplit-output

data:
  - name: math
    path: math.jsonl
    weight: 0.7
    prompt: "{question}\n"
    completion: "{answer}"
  - name: chat
    path: chats.jsonl
    weight: 0.3   # or by update, as in {0: 0.3, 500: 0.6}
mix_by: tokens
mix_stop: first
eval_fraction: 0.05   # each source gets an evaluation loss of its own

packing: true
max_length: 1024
per_device_train_batch_size: 1
learning_rate: 2e-5
num_train_epochs: 1
logging_steps: 1
save_steps: 500
save_total_limit: 2
