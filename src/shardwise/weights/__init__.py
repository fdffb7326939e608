"""The library: layouts, and the plans that load, sync, save and restore them."""
