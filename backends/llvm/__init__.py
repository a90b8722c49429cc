"""Translates the loop IR to LLVM IR, for CPUs and GPUs alike.

It takes a module that has been through `loop_passes`, so every loop and branch is already in the
IR. `statements` and `expressions` do the translation, over the builder in `code`. A backend
subclasses `Expressions` to say how memory is reached, and supplies the functions around a kernel.
Pointers are typed, as libNVVM needs them to be.
"""
