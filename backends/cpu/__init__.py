"""Runs the loop IR as machine code on this processor."""
