"""DeepSpeed: start-up, "auto" values and checkpoints."""
