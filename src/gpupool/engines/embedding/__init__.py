"""Embedding and reranking models, on sentence-transformers."""
