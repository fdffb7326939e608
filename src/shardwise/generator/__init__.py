"""Only forwards: an installation made before an upgrade still names these modules as its entry points for vLLM."""
