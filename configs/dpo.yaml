# raysplit train configs/dpo.yaml --data FILE, with the columns prompt, chosen and rejected
# Any field of trl.ModelConfig and trl.DPOConfig can go here, and flags override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: raysplit-output

method: dpo
beta: 0.1
eval_fraction: 0.05

max_length: 1024
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 5e-7
num_train_epochs: 1
logging_steps: 1
save_steps: 500
save_total_limit: 2
