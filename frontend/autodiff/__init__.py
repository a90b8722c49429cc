"""Differentiation, which maps the tensor IR into itself."""
