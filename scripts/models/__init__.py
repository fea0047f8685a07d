"""Tiny models and data, and what transformers makes of them."""
