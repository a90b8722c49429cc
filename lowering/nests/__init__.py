"""The loop nests that compute one stage over one tile."""
