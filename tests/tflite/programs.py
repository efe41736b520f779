"""Small models that keep resource variables, as name to subgraphs."""

import numpy as np

from tests.tflite.cases import CASES, I32, int8, quantized, real, weight
from tests.tflite.writer import Net, Op, Value, const, fed, options, variable


def vector(size=3):
    return Value(shape=(size,))


def handle():
    return Value(fields={"type": 13})


class Script:
    """The operators of one subgraph. A variable is given by its name, or by a handle."""

    def __init__(self, *inputs, once=None):
        self.inputs, self.ops = list(inputs), []
        if once:
            self.ops.append(Op("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=once)))

    def op(self, kind, inputs, output, settings=None):
        self.ops.append(Op(kind, inputs, [output], settings))
        return output

    def find(self, name, container=""):
        if isinstance(name, Value):
            return name
        settings = options("VarHandle", sharedName=name, container=container)
        return self.op("VAR_HANDLE", [], handle(), settings)

    def read(self, name, into=None):
        return self.op("READ_VARIABLE", [self.find(name)], into or vector())

    def assign(self, name, value):
        self.ops.append(Op("ASSIGN_VARIABLE", [self.find(name), value], []))
        return self

    def add_to(self, name, addend):
        def like():
            return Value(addend.dtype, addend.shape)

        total = self.op("ADD", [self.read(name, like()), addend], like())
        self.assign(name, total)
        return total

    def join(self, parts, output):
        return self.op("CONCATENATION", parts, output, options("Concatenation"))

    def branch(self, inputs, outputs, then, otherwise):
        settings = options("If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
        self.ops.append(Op("IF", inputs, outputs, settings))

    def loop(self, inputs, condition, body):
        outputs = [Value(x.dtype, x.shape, fields=x.fields) for x in inputs]
        settings = options("While", condSubgraphIndex=condition, bodySubgraphIndex=body)
        self.ops.append(Op("WHILE", inputs, outputs, settings))
        return outputs

    def gives(self, *outputs):
        return Net(self.ops, self.inputs, list(outputs))


def starting(**values):
    script = Script()
    for name, value in values.items():
        script.assign(name, value)
    return script.gives()


def below(limit, *others):
    test = Script(count := Value(I32), *others)
    return test.gives(test.op("LESS", [count, const(limit)], Value(bool)))


def running_sum(start=None):
    main = Script(x := real(3), once=1)
    scaled = main.op("MUL", [x, main.read("gain")], vector())
    start = start or weight(3)
    return main.gives(main.add_to("sum", scaled)), starting(gain=weight(3), sum=start)


def ring_buffer():
    """As streaming convolutions are converted."""

    def window(rows):
        return Value(np.int8, (rows, 2), scale=0.03, zero=5)

    main = Script(x := quantized(1, 2), once=1)
    whole = main.join([main.read("past", window(3)), x], window(4))
    main.assign("past", main.op("SLICE", [whole, const([1, 0]), const([3, 2])], window(3)))
    start = const(np.full((3, 2), 5), np.int8, scale=0.03, zero=5)
    return main.gives(main.op("QUANTIZE", [whole], int8())), starting(past=start)


def computed_start():
    start = Script()
    filled = start.op("FILL", [const([300]), const(0.5)], vector(300))
    start.assign("a", filled).assign(
        "b", start.op("NEG", [start.read("a", vector(300))], vector(300))
    )
    main = Script(x := real(300), once=1)
    return main.gives(main.add_to("a", x), main.add_to("b", x)), start.gives()


def swapped():
    main = Script(x := real(3), once=1)
    a, b = main.read("a"), main.read("b")
    main.assign("a", b).assign("b", a).assign("last", x).assign("fixed", weight(3))
    values = {name: weight(3) for name in ("a", "b", "last", "fixed")}
    return main.gives(main.op("ADD", [a, x], vector()), b), starting(**values)


def growing():
    main = Script(x := real(3), once=1)
    history = main.join([main.read("history", Value()), x], vector(4))
    return main.assign("history", history).gives(history), starting(history=weight(1))


def in_a_branch():
    """One branch finds its variable, and the other is handed its own."""
    main = Script(flag := fed([True]), x := real(3), once=1)
    main.branch([flag, main.find("b"), x], [y := vector()], 2, 3)
    then, otherwise = Script(handle(), vector()), Script(handle(), vector())
    scaled = then.op("MUL", [then.inputs[1], then.read("gain")], vector())
    return (
        main.gives(y, main.read("a"), main.read("b")),
        starting(a=weight(3), b=weight(3), gain=weight(3)),
        then.gives(then.add_to("a", scaled)),
        otherwise.gives(otherwise.add_to(*otherwise.inputs)),
    )


def in_a_branch_without_outputs():
    main = Script(flag := fed([True]), x := real(3), once=1)
    main.branch([flag, x], [], 2, 3)
    then = Script(vector())
    then.add_to("sum", then.inputs[0])
    idle = Script(vector()).gives()
    return main.gives(main.read("sum")), starting(sum=weight(3)), then.gives(), idle


def assigned_in_the_first_run():
    main = Script(x := real(3), once=1)
    is_first = main.op("LESS", [main.add_to("runs", const([1])), const([2])], Value(bool, (1,)))
    main.branch([is_first, x], [y := vector()], 2, 3)
    first, later = Script(vector()), Script(vector())
    first.assign("sum", first.inputs[0])
    return (
        main.gives(y),
        starting(runs=const([0])),
        first.gives(first.read("sum")),
        later.gives(later.add_to("sum", later.inputs[0])),
    )


def in_a_loop():
    """The condition counts its calls, and the body passes a handle on."""
    main = Script(start := fed(0), x := real(3), once=1)
    _, passed, _ = main.loop([start, main.find("sum"), x], 2, 3)
    test = Script(count := Value(I32), handle(), vector())
    test.add_to("tests", const([1]))
    body = Script(step := Value(I32), total := handle(), addend := vector())
    body.add_to(total, body.op("MUL", [addend, body.read("gain")], vector()))
    return (
        main.gives(main.read(passed), main.read("tests", Value(I32, (1,)))),
        starting(sum=weight(3), gain=weight(3), tests=const([0])),
        test.gives(test.op("LESS", [count, const(2)], Value(bool))),
        body.gives(body.op("ADD", [step, const(1)], Value(I32)), total, addend),
    )


def in_a_branch_in_a_loop():
    main = Script(start := fed(0), x := real(3), once=1)
    main.loop([start, x], 2, 3)
    body = Script(step := Value(I32), addend := vector())
    body.branch(
        [body.op("LESS", [step, const([2])], Value(bool, (1,))), addend], [y := vector()], 4, 5
    )
    then, otherwise = Script(vector()), Script(vector())
    return (
        main.gives(main.read("a"), main.read("b")),
        starting(a=weight(3), b=weight(3)),
        below(3, vector()),
        body.gives(body.op("ADD", [step, const(1)], Value(I32)), y),
        then.gives(then.op("TANH", [then.add_to("a", then.inputs[0])], vector())),
        otherwise.gives(otherwise.add_to("b", otherwise.inputs[0])),
    )


def in_a_composite():
    main, inner = Script(x := real(3), once=1), Script(vector())
    settings = options(
        "StableHLOComposite", name="a.b", decompositionSubgraphIndex=2, compositeAttributes=[0]
    )
    return (
        main.gives(main.op("STABLEHLO_COMPOSITE", [x], vector(), settings)),
        starting(sum=weight(3)),
        inner.gives(inner.add_to("sum", inner.inputs[0])),
    )


def cell_in_a_loop():
    main = Script(start := fed(0), x := real(2, 4))
    body = Script(step := Value(I32), h := Value(shape=(2, 4)))
    inputs = [h, weight(4, 4), weight(4, 4), weight(4), variable(2, 4)]
    y = body.op("RNN", inputs, Value(shape=(2, 4)), CASES["RNN"][0].ops[0].options)
    return (
        main.gives(main.loop([start, x], 1, 2)[1]),
        below(2, Value(shape=(2, 4))),
        body.gives(body.op("ADD", [step, const(1)], Value(I32)), y),
    )


PROGRAMS = {
    make.__name__: make()
    for make in (
        running_sum,
        ring_buffer,
        computed_start,
        swapped,
        growing,
        in_a_branch,
        in_a_branch_without_outputs,
        assigned_in_the_first_run,
        in_a_loop,
        in_a_branch_in_a_loop,
        in_a_composite,
        cell_in_a_loop,
    )
}
