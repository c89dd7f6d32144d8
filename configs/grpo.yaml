# raysplit train configs/grpo.yaml --data FILE, with the column prompt and whatever the rewards read
# Any field of trl.ModelConfig and trl.GRPOConfig can go here, and flags override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: raysplit-output

method: grpo
# TRL's own, by name; or yours, as module.function, from the folder that the command runs in.
reward_funcs: [think_format_reward]
num_generations: 8
max_completion_length: 256

# A generation has workers x 4 x 4 completions, so two prompts for each worker.
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
learning_rate: 1e-6
num_train_epochs: 1
logging_steps: 1
save_steps: 100
save_total_limit: 2
