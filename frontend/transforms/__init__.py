"""Transforms and analyses of the tensor IR that frameworks ask for, such as batching."""
