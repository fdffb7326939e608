"""The parts of training, from what was sampled to the workers that sample and learn."""
