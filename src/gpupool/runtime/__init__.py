"""Runs a causal language model: shards, the paged KV cache, the scheduler, the sampler and kernels."""
