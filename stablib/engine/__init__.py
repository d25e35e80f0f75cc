"""Measures one model: reads it, attacks it and certifies it. It imports nothing else of ours."""
