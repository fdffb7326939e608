"""A checksum that is computed where the tensor is, so that proving a device's memory moves 8 bytes to the host.

The bytes are laid out as rows of 64-bit words, and every row and every column is summed. Up to three wrong words
always change a sum, and more hide only if they cancel both ways. The sums are then mixed with their positions.
"""

import torch

_ROW_WORDS = 256
_ROW_BYTES = 8 * _ROW_WORDS
_ODD = 0x2545F4914F6CDD1D
_LOW_HALF = (1 << 32) - 1


@torch.inference_mode()
def checksum(flat: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor's bytes, as an int64 scalar on its device. It is the same on every device."""
    data = flat.reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % _ROW_BYTES
    parts = [data[whole:].to(torch.int64)]
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        parts += words.sum(1), words.sum(0)
    mixed = torch.cat(parts)
    mixed += torch.arange(1, len(mixed) + 1, device=flat.device) * _ODD
    for _ in range(2):
        mixed ^= (mixed >> 32) & _LOW_HALF
        mixed *= _ODD
    return mixed.sum()
