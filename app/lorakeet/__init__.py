"""Lorakeet: an inference server for many LoRA adapters on one base model."""
