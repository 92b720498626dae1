"""The worker that each rank runs, which generates images and batches their denoising steps."""
