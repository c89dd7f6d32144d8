"""Folding: a decoder's layers compute no padding, and a prefix that rows share only once. Start at `trainer.py`."""
