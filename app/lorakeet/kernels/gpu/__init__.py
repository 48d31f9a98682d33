"""The kernels for NVIDIA GPUs, in Triton. Start at `backend`; `updates` is how adapters ride in the other kernels."""
