"""Rewrites of the tensor IR that serve every target."""
