"""Turns a tensor program into loops for a described target."""
