"""The schemas of stored results, model files and checkpoints."""
