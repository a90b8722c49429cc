"""Checkpointing: a long scan runs in segments, so that no history is ever in memory whole.

The gradient of a scan reads all its steps, last to first. Here it reads one segment at a time,
which it computes again from the state that an earlier sweep left at the segment's start:

    scan t < 16 { h[t] = sin(h[t - 1]) + x[t] }
    scan t < 16 reversed { d[t] = d_y[t] + d[t + 1] * cos(h[t]) }
    d_x[t] = d[t]

becomes

    scan t < 16 {
        h[t] = sin(h[t - 1]) + x[t]
        kept[(t + 1) // 4] += h[t] if (t + 1) % 4 == 0
    }
    scan s < 4 reversed {
        scan j < 4 { h'[s, j] = sin(select(j >= 1, h'[s, j - 1], kept[s])) + x[s * 4 + j] }
        scan j < 4 reversed {
            d'[s, j] = d_y[s * 4 + j] + select(j < 3, d'[s, j + 1], d'[s + 1, 0]) * cos(h'[s, j])
        }
        d_x[s * 4 + j] += d'[s, j]
    }

Storage folding then leaves `h` two steps, `h'` one segment and `d'` two. With about as many
segments as steps in each, memory grows with the square root of the length. A scan that only feeds
stages which move along with it, as in a forward pass, needs the segments but no checkpoints.

The pass knows nothing of gradients, and sees only which steps each stage reads. In reading order:

    region     the statements that can move along the steps together
    slices     gives single steps, such as the final state, tensors of their own
    batches    keeps a batch axis parallel through the sums that cross it
    segments   writes those statements as one scan over segments
    driver     decides where that pays
"""
