"""The choices that decide speed: which statements run together, and in what tiles."""
