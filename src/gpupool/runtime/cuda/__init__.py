"""The tuned path for CUDA and ROCm cards: Triton kernels, and graphs for decoding."""
