"""Running a TFLite file, on inputs in its order, in LiteRT and in Manylane."""

import warnings

from ai_edge_litert.interpreter import Interpreter, OpResolverType

import manylane as ml


def invoke(data, inputs, kernels=OpResolverType.BUILTIN_REF):
    """A fresh interpreter, since one keeps its variables, after one run."""
    with warnings.catch_warnings(action="ignore"):  # that keeping tensors is meant for debugging
        interpreter = Interpreter(
            model_content=data,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=kernels == OpResolverType.BUILTIN_REF,
        )
    slots = [details["index"] for details in interpreter.get_input_details()]
    for slot, value in zip(slots, inputs, strict=True):
        interpreter.resize_tensor_input(slot, value.shape)
    interpreter.allocate_tensors()
    for slot, value in zip(slots, inputs, strict=True):
        interpreter.set_tensor(slot, value)
    interpreter.invoke()
    return interpreter


def litert_stream(data, feeds):
    """One interpreter's outputs for each of some consecutive runs."""
    interpreter = invoke(data, feeds[0])
    slots = [each["index"] for each in interpreter.get_output_details()]
    answers = [[*map(interpreter.get_tensor, slots)]]
    for inputs in feeds[1:]:
        for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        answers.append([*map(interpreter.get_tensor, slots)])
    return answers


def litert(data, inputs, kernels=OpResolverType.BUILTIN_REF):
    interpreter = invoke(data, inputs, kernels)
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def manylane(data, inputs, **keywords):
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(data, **keywords)
        names = [info.name for info in net.inputs]
        return list(net.run(dict(zip(names, inputs, strict=True))).values())
