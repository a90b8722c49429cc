"""Schedules for a GPU. A task is a block of threads, and a vector is one thread's wide access."""
