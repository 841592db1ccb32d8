"""The KV cache's tiers: pages that leave the device wait in RAM, then on disk."""
