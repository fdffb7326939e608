"""The trainer, the generator and the scorer, each as one object over its workers."""
