"""Naming LoRA files and their scales. Reading their tensors is in `weights`. Nothing here imports torch."""
