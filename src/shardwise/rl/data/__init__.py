"""Prompt files, the rollout record, and micro-batches."""
