"""Source text to syntax trees, and the diagnostics that point back at the text."""
