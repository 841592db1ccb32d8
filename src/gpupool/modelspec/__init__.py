"""A model's family, layers and sizes, from its config and weight headers. Standard library only."""
