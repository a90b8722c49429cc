"""LLVM IR to assembly or object code, for any `Machine`. Nothing here depends on the host."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding

from einsmith.backends.state import STATE
from einsmith.lowering.target import Machine

# Whichever thread drops the last reference to an LLVM object takes this lock to free it.
STATE.inner_locks.append(binding.ffi.lib._lock)


def new_target_machine(machine: Machine, level: int = 2) -> Any:
    """LLVM's code generator for `machine`, at an optimisation level."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # For inline assembly. llvmlite offers no other parser.
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=level, jit=True)


@functools.cache
def target_machine(machine: Machine) -> Any:
    """A shared code generator. It must not be given to an engine, which would own it."""
    return new_target_machine(machine)


def parsed(text: str, machine: Machine) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(target_machine(machine).target_data)
    module.verify()
    return module


def optimized(text: str, machine: Machine) -> Any:
    """Vectors and unrolling are explicit in the IR, so LLVM's own would only take time."""
    module = parsed(text, machine)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = binding.create_pass_builder(target_machine(machine), options)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly(text: str, machine: Machine) -> str:
    return str(target_machine(machine).emit_assembly(optimized(text, machine)))


def object_code(text: str, machine: Machine) -> bytes:
    return bytes(target_machine(machine).emit_object(optimized(text, machine)))
