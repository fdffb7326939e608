"""The back end that trains with Megatron Core: its layers, schedules, gradient buffers and optimizer."""
