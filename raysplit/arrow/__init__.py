"""Rows as Arrow: canonical forms, tensors, tokens and fingerprints."""
