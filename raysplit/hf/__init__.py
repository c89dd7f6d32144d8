"""The adapter for transformers and TRL."""
