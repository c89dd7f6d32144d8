# raysplit train configs/lora.yaml --data FILE
# Any field of trl.ModelConfig and trl.SFTConfig can go here, and flags override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: raysplit-output

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
merge_adapter: true   # also saves a whole model, in output_dir/merged

packing: true
max_length: 1024
per_device_train_batch_size: 1
learning_rate: 2e-4
num_train_epochs: 1
logging_steps: 1
save_steps: 500
save_total_limit: 2
