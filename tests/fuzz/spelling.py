"""Writes the tree of a random program as `.ein` text."""

import re

from trees import COMPARISONS, Node, assigned, size_of

_LEVELS = [("??",), ("or",), ("and",), ("not",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>")]
_LEVELS += [("+", "-"), ("*", "/", "//", "%"), ("neg",), ("**",)]
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_ATOM = len(_LEVELS)
_ATTRIBUTES = {"shift": "shift = 1", "flag": "flag = false", "scale": "scale = 0.5"}
_ATTRIBUTES |= {"mode": 'mode = "clip"', "short": "short = f32", "taps": "taps = (0, 1)"}
_ATTRIBUTES |= {size: f"{size}: int" for size in "IJKLR"}


def written(program):
    """The source, whose last op is the program's, and the attributes that its call needs."""
    definitions = {}
    text, attributes = _Writer(program, definitions, program.op, is_main=True).op()
    given = program.sizes | program.attributes
    return "\n".join([*definitions, text]), {name: given[name] for name in attributes}


def in_two_files(source, name):
    """The program's own op, and all that it calls, which it imports from the file `name`."""
    start = source.rindex("op f(")
    library, main = source[:start], source[start:]
    for callee in re.findall(r"(?m)^(?:op|fn) (\w+)", library):
        main = re.sub(rf"(?<![\w.]){callee}\(", f"own.{callee}(", main)
    return f'use "{name}" as own\n{main}', library


def _join(items):
    return ", ".join(items)


def _shape(tensor):
    return f"[{_join(map(size_of, tensor.axes))}]"


class _Writer:
    """For one op. `definitions` collects the text of all that it calls."""

    def __init__(self, program, definitions, node, is_main=False):
        self.program, self.definitions, self.node = program, definitions, node
        self.inputs = program.inputs if is_main else node.data.inputs
        self.shapes = {tensor.name: tensor.axes for tensor in self.inputs}
        # A callee's argument may be wider than `T`, so each of its inputs has a variable of its own.
        self.types = {t.name: t.dtype if is_main else f"T{t.name}" for t in self.inputs}

    def op(self):
        """Its text, and its attributes. A size that no input has is one of those."""
        (name, _, outputs, _), (block, rule) = self.node.data, self.node.args
        declared = [tensor for tensor in assigned(block).values() if tensor.dtype]
        typed = {t.name: f"{t.name}: {self.dtype(t.dtype)}{_shape(t)}" for t in declared}
        results = [typed.pop(y) if y in typed and "H" not in typed[y] else y for y in outputs]
        lines = [*(f"let {text}" for text in typed.values()), *self.block(block, ())]
        if re.search(r"\bH\b", " ".join(lines)):
            lines.insert(0, "const H = (I + 1) // 2")
        gradient = self.block(rule, ())
        used = set(re.findall(r"\w+", " ".join([*lines, *results, *gradient])))
        used -= {size_of(index) for tensor in self.inputs for index in tensor.axes}
        attributes = [name for name in _ATTRIBUTES if name in used]
        parameters = _join(
            f"{t.name}{'?' * (t.name == 'bias')}: {self.types[t.name]}{_shape(t)}"
            for t in self.inputs
        )
        parameters += f"; {_join(map(_ATTRIBUTES.get, attributes))}" * bool(attributes)
        result = results[0] if len(results) == 1 else f"({_join(results)})"
        lines = _braced(f"op {name}({parameters}) -> {result}", lines)
        lines += _braced(f"grad {name}", gradient) if gradient else []
        # Only an input binds `H`, and only in a callee.
        is_bound = any(size_of(index) == "H" for t in self.inputs for index in t.axes)
        return "\n".join(x for x in lines if not (is_bound and "const H" in x)), attributes

    def dtype(self, name):
        is_bound = any(self.types[t.name] == name and t.name != "bias" for t in self.inputs)
        return name if is_bound or name == "short" else self.program.dtype(name)

    def block(self, node, steps):
        return [line for each in node.args for line in getattr(self, f"_{each.op}")(each, steps)]

    def _define(self, node, steps):
        tensor, (value,) = node.data, node.args
        text = self.text(value)
        if tensor.style == "packed" and not steps and tensor.axes:
            text = text.replace(f"[{_join(tensor.axes)}]", "[*s]")
            for position, index in enumerate(tensor.axes):
                text = re.sub(rf"\b{index}\b", f"s[{position}]", text)
            return [f"{tensor.name}[*s < ({_join(map(size_of, tensor.axes))},)] = {text}"]
        known = {*steps, *(self.inferred(value) if tensor.style == "implicit" else ())}
        left = _join(i if i in known else f"{i} < {size_of(i)}" for i in tensor.axes)
        return [f"{tensor.name}{f'[{left}]' * bool(left)} = {text}"]

    def _scatter(self, node, steps):
        tensor, combine = node.data
        lines = []
        for ranges, subscripts, value, guard in (update.args for update in node.args):
            line = f"{tensor.name}[{self.text(subscripts)}] {combine} {self.text(value)}"
            line += f" for {self.text(ranges)}" * bool(ranges.args)
            lines.append(line + f" if {self.text(guard)}" * (guard.data is not True))
        return lines

    def _scan(self, node, steps):
        (index, reverse), (block, stop) = node.data, node.args
        lines = self.block(block, (*steps, index))
        lines += [f"stop if {self.text(stop)}"] * (stop.data is not False)
        return _braced(f"scan {index} < {size_of(index)}{' reversed' * reverse}", lines)

    def _if(self, node, steps):
        condition, then, otherwise = node.args
        lines = _braced(f"if {self.text(condition)}", self.block(then, steps))
        return lines[:-1] + _braced("} else", self.block(otherwise, steps))

    def _call(self, node, steps):
        (results, sliced), (callee, *arguments) = node.data, node.args
        if (ending := callee.data.attributes) is None:
            text, attributes = _Writer(self.program, self.definitions, callee).op()
            self.definitions[text] = None
            ending = "".join(f", {name} = {name}" for name in attributes)

        def target(tensor):
            own = {i: i if i in steps else f"{i} < {size_of(i)}" for i in sliced}
            return tensor.name + f"[{_join(own.get(i, ':') for i in tensor.axes)}]" * bool(sliced)

        left = target(results[0]) if len(results) == 1 else f"({_join(map(target, results))})"
        line = f"{left} = {callee.data.name}({_join(map(self.text, arguments))}{ending})"
        return [line.replace(":, :]", "...]")]

    def inferred(self, node, nested=True):
        """The indices that are whole subscripts of inputs in `node`, and so need no range."""
        if node.op == "read" and node.data in self.shapes:
            pairs = zip(node.args, self.shapes[node.data])
            return {arg.data for arg, axis in pairs if arg.op == "name" and arg.data[0] == axis[0]}
        if node.op == "reduce" and not nested:
            return set()
        return set().union(*(self.inferred(arg, nested) for arg in node.args))

    def text(self, node, least=0):
        """In parentheses if it binds less tightly than `least`."""
        text, level = self._text(node)
        return f"({text})" if level < least else text

    def _text(self, node):
        op, args, data = node.op, node.args, node.data
        level = _PRECEDENCE.get(op, _ATOM)
        match op:
            case "literal":
                text = repr(data).lower()
                return text, _PRECEDENCE["neg"] if text[0] == "-" else _ATOM
            case "name":
                return data, _ATOM
            case "whole":
                return ":", _ATOM
            case "list":
                return _join(map(self.text, args)), _ATOM
            case "range" if args:
                return f"{data} in {'..'.join(self.text(x, _PRECEDENCE['+']) for x in args)}", 0
            case "range":
                return f"{data} < {size_of(data)}", 0
            case "read" if all(arg.op == "whole" for arg in args):
                return data, _ATOM
            case "read":
                return f"{data}[{_join(map(self.text, args))}]", _ATOM
            case "reduce":
                return self._reduction(node), _ATOM
            case "spelled":
                self.definitions.update({data.definition: None} if data.definition else {})
                return data.template.format(*(self.text(arg, _ATOM) for arg in args)), _ATOM
            case "??":
                return f"{self.text(args[0])} ?? {self.text(args[1], _ATOM)}", level
            case "neg" | "not":
                return f"{'-' if op == 'neg' else 'not '}{self.text(args[0], level + 1)}", level
            case "popcount":
                return f"popcount({self.text(Node('cast', 'int', args, data))})", _ATOM
            case "bitcast":
                return f"bitcast(f32({self.text(args[0])}), i32)", _ATOM
            case _ if op in _PRECEDENCE:
                left = level + (op in (*COMPARISONS, "**"))
                return f"{self.text(args[0], left)} {op} {self.text(args[1], level + 1)}", level
        return f"{self.dtype(data) if op == 'cast' else op}({_join(map(self.text, args))})", _ATOM

    def _reduction(self, node):
        (name, implicit, dtype), (ranges, term, *rank) = node.data, node.args
        body = f"{dtype}({self.text(term)})" if dtype else self.text(term)
        operands = _join([body, *map(self.text, rank)])
        known = self.inferred(term, nested=False) if implicit else ()
        plain = [r.data for r in ranges.args if r.data in known and not r.args]
        # Only for these does the order of the indices not matter.
        if len(plain) == len(ranges.args) and (len(plain) == 1 or name in ("sum", "mean", "any")):
            if not any(each.op == "reduce" for each in term.walk()):
                return f"{name}({operands})"
        binders = (r.data if r.data in plain else self.text(r) for r in ranges.args)
        return f"{name}[{_join(binders)}]({operands})"


def _braced(head, lines):
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]
