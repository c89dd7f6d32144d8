# raysplit train configs/ddp.yaml --data FILE
# Any field of trl.ModelConfig and trl.SFTConfig can go here, and flags override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: raysplit-output
# text: "{question}\n{answer}"   # builds the text from columns

packing: true
max_length: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 1
num_train_epochs: 1
learning_rate: 2e-5
logging_steps: 1
save_steps: 500
save_total_limit: 2
