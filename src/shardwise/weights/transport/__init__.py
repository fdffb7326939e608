"""Carry out the copies of a plan: over shared memory, TCP, NIXL or a process group."""
