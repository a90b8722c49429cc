"""Schedules for a CPU. A task runs on one core, in explicit vectors."""
