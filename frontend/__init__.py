"""From syntax trees to the tensor IR, and the transforms that map that IR into itself."""
