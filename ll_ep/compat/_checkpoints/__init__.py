"""Reads Hugging Face checkpoints an expert at a time."""
