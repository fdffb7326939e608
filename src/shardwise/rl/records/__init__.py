"""What was sampled, and what is trained on."""
