"""Text-to-image models, on diffusers."""
