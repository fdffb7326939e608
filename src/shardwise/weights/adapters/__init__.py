"""Describe someone's tensors as boxes of logical tensors. An adapter never moves memory."""
