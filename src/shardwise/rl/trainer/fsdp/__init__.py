"""The back end that trains transformers models with FSDP2."""
