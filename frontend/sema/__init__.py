"""Semantic analysis: what can be checked in a source file without any arguments."""
