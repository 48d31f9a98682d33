"""The base model's files: finding them, and reading their tensors without torch."""
