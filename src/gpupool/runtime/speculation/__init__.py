"""Guesses at an answer's next tokens, so that one step can check several."""
