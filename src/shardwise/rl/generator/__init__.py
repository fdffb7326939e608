"""Engines that sample from their own copy of the weights."""
