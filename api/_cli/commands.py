"""The subcommands of `einsmith`, and their options."""

import importlib.metadata
import statistics
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from einsmith._check_grads import check_bound
from einsmith._cli.call import module, parse
from einsmith._cli.printing import checked_standard_output
from einsmith._cli.writing import Output
from einsmith._dispatch.arguments import element_type
from einsmith._module import summary
from einsmith._settings import get_num_threads
from einsmith.backends.state import MAX_THREADS
from einsmith.dsl.diagnostics import Error, count
from einsmith.frontend.ir.semantics import Array

app = typer.Typer(
    help="Compile, run and differentiate the tensor ops in a .ein file.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[str, typer.Argument(help="A .ein file, or `std` for the standard library.")]
Name = Annotated[str, typer.Argument(help="The name of an op in it.")]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...",
        help="A value is a .npy file, a literal, or a type for random data: f32[8,16], i64[8]<100.",
    ),
]
Inputs = Annotated[
    Path | None, typer.Option("--input", "-i", help="An .npz file of inputs, by name.")
]
Grad = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="The inputs to differentiate by.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random data.")]
Backend = Annotated[str, typer.Option(help="cpu, cuda, cuda-sim, mlir, vulkan or reference.")]
Stage = Annotated[
    str,
    typer.Option(help="elaborated, ir, loops, llvm, asm, ptx, mlir, schedule, times, or a pass."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="By default, one a core.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"einsmith {importlib.metadata.version('einsmith')}")
        raise typer.Exit


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Python would add the line of this package that warned, which means nothing to a user."""
    print(f"warning: {message}", file=sys.stderr)


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = _show_warning


@app.command()
def run(
    file: File,
    op: Name,
    arguments: Arguments = None,
    inputs: Inputs = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="An .npz file for the results, or an .npy for one.",
        ),
    ] = None,
    grad: Grad = None,
    seed: Seed = 0,
    backend: Backend = "cpu",
    threads: Threads = None,
    locals_: Annotated[
        bool, typer.Option("--locals", help="Give every named tensor, and not only the outputs.")
    ] = False,
    find_nan: Annotated[
        bool, typer.Option("--find-nan", help="Fail where a NaN or an infinity is first made.")
    ] = False,
) -> None:
    """Run an op, and with --grad its gradient. A cotangent is ones, or given as d_OUTPUT=VALUE."""
    call = parse(
        file, op, arguments, archive=inputs, grad=grad, seed=seed, backend=backend, threads=threads
    )
    names = call.local_names() if locals_ else call.result_names()
    destination = None if output is None else Output(output, names)
    if find_nan:
        call.find_nan()
    results = call.locals() if locals_ else call.run()
    if destination:
        destination.save(results)
    if not (destination and destination.is_standard_output):
        _show(results, elements=destination is None)


def _show(results: Mapping[str, Array], elements: bool) -> None:
    for name, array in results.items():
        print(f"{name}: {element_type(array)}{list(array.shape)}")
        if elements:
            print(np.array2string(array, separator=", ", threshold=200, edgeitems=2))


@app.command()
def check(files: Annotated[list[str], typer.Argument(metavar="FILE...")]) -> None:
    """Find the mistakes that do not depend on an op's arguments."""
    for file in files:
        print(f"{file}: ok, {count(len(list(module(file))), 'op')}")


@app.command("list")
def list_ops(file: File) -> None:
    """Show the signature and the docstring of each op."""
    ops = module(file)
    for name in ops:
        print(summary(ops[name]._dispatcher.definition.source.syntax))


@app.command()
def emit(
    file: File,
    op: Name,
    arguments: Arguments = None,
    stage: Stage = "ir",
    arch: Annotated[str | None, typer.Option(help="A GPU architecture, such as sm_90.")] = None,
    inputs: Inputs = None,
    grad: Grad = None,
    seed: Seed = 0,
    backend: Annotated[str | None, typer.Option(help="By default cpu, or for PTX cuda.")] = None,
) -> None:
    """Show what the compiler makes of an op, or with --grad of its gradient."""
    backend = backend or ("cuda" if stage == "ptx" or arch else "cpu")
    call = parse(file, op, arguments, archive=inputs, grad=grad, seed=seed, backend=backend)
    print(call.lower().text(stage, arch).rstrip())


@app.command()
def bench(
    file: File,
    op: Name,
    arguments: Arguments = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to repeat it for.")] = 1.0,
    inputs: Inputs = None,
    grad: Grad = None,
    seed: Seed = 0,
    backend: Backend = "cpu",
    threads: Threads = None,
) -> None:
    """Time an op, and with --grad its gradient too."""
    call = parse(
        file, op, arguments, archive=inputs, grad=grad, seed=seed, backend=backend, threads=threads
    )
    times: list[float] = []
    spent = 0.0
    while len(times) <= 3 or spent - times[0] < seconds:
        start = time.perf_counter()
        call.run()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    first, *rest = (1e3 * t for t in times)
    passes = "forward and backward" if call.wrt else "forward"
    print(f"{op}, {passes}, {count(get_num_threads(), 'thread')}")
    print(
        f"median {statistics.median(rest):.4g} ms, fastest {min(rest):.4g} ms, of {len(rest)} runs"
    )
    print(f"first call, with compiling: {first:.0f} ms")


@app.command()
def explain(
    file: File,
    op: Name,
    arguments: Arguments = None,
    inputs: Inputs = None,
    grad: Grad = None,
    seed: Seed = 0,
    backend: Backend = "cpu",
    threads: Threads = None,
) -> None:
    """Time each kernel of an op, and with --grad of its gradient, and say what holds it back."""
    call = parse(
        file, op, arguments, archive=inputs, grad=grad, seed=seed, backend=backend, threads=threads
    )
    print(call.op.explain(wrt=call.wrt, **call.inputs, **call.attributes))


@app.command()
def gradcheck(
    file: File,
    op: Name,
    arguments: Arguments = None,
    order: Annotated[int, typer.Option(min=1, help="The highest derivative to check.")] = 1,
    inputs: Inputs = None,
    grad: Grad = None,
    seed: Seed = 0,
    backend: Backend = "cpu",
    threads: Threads = None,
) -> None:
    """Compare an op's gradients with finite differences."""
    call = parse(
        file, op, arguments, archive=inputs, grad=grad, seed=seed, backend=backend, threads=threads
    )
    check_bound(
        call.op,
        *call.op._dispatcher.binder.bind((), call.inputs | call.attributes),
        order,
        call.wrt or None,
    )
    print(f"{op}: ok, the gradients match finite differences to order {order}")


@app.command()
def export(
    file: File,
    op: Name,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="NAME.o", help="NAME.h is written beside it.")
    ],
    arguments: Arguments = None,
    grad: Grad = None,
    dynamic: Annotated[
        list[str] | None, typer.Option(metavar="M,N", help="The sizes that may vary.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="TRIPLE", help="Such as aarch64-linux-gnu.")
    ] = None,
    cpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default this one, or with --target the oldest."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Its name in C. By default, the op's.")] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_THREADS, help="How many to tune for. By default, one a core."),
    ] = None,
    inputs: Inputs = None,
) -> None:
    """Compile an op, and with --grad its gradient, into an object file and a C header."""
    from einsmith._cli.export import write  # It loads LLVM, which the other commands may not need.

    call = parse(file, op, arguments, archive=inputs, grad=grad, seed=0, backend="cpu")
    write(call, output, name=name, dynamic=dynamic or (), triple=target, cpu=cpu, threads=threads)


@app.command()
def lsp(
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,  # Many clients add it.
) -> None:
    """Run a language server for editors, on standard input and output."""
    try:
        from einsmith._lsp import serve
    except ModuleNotFoundError as error:
        note = "install it with `pip install pygls`, or in a checkout with `pip install '.[lsp]'`"
        raise Error(f"the language server needs the extra `lsp`: {error}", note=note) from None
    serve()


def main() -> None:
    try:
        with checked_standard_output():
            app(prog_name="einsmith")
    except Error as error:
        sys.exit(str(error))
    except MemoryError as error:
        sys.exit(f"error: out of memory: {error}")
