"""Saving a trainer's checkpoints, and resuming from them."""
