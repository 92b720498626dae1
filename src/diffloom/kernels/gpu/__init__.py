"""Triton kernels. `fused.py` and `narrow.py` define what they compute, and `dispatch.py` imports them at first use."""
