"""Start workers, and call them. The driver holds no model."""
