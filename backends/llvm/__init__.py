"""Translates the loop IR to LLVM IR. Pointers are typed, as libNVVM needs them to be."""
