"""The loop IR: loops over flat buffers, with explicit vectors and threads."""
