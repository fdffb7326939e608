"""Sync through object storage, with no catalog and no connection. docs/storage.md describes the format."""
