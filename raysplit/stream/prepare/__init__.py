"""Preparing rows that have been pulled: they are cut into chunks, transformed and measured."""
