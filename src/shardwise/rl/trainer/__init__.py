"""The FSDP2 model, its optimizer and their offload."""
