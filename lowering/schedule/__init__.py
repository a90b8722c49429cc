"""The choices that decide speed: which statements run together, and in what tiles.

`choices` defines a `Schedule`, and `printer` shows one. `search` makes one, with `fusion` and
`tiling`, which rate `groups` by their `footprint`. `binding` checks one against a program.
"""
