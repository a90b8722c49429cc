"""The work of one stage over one tile, and the parts that every target builds its loops from."""
