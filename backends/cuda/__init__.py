"""Runs the loop IR on an NVIDIA GPU, or on an emulator of one."""
