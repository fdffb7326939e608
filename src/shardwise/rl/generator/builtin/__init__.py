"""The built-in engine: transformers' forward pass, in a decoding loop of our own."""
