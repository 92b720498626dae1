"""The Triton kernels for GPUs. Each has a plain torch reference, and `dispatch.py` imports them on first use."""
