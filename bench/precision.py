"""What `precision="bfloat16"` costs in accuracy.

    MANYLANE_VECTOR_BITS=512 python -m bench.precision model.onnx

On a CPU without AVX-512 BF16, that variable gives the same roundings in portable code.
"""

import argparse

import numpy as np

import manylane as ml
from bench import models


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    models.add_arguments(parser)
    with ml.Runtime() as runtime:
        for case in models.cases(parser.parse_args()):
            nets = [runtime.load_blocking(case.file, precision=p) for p in ("float32", "bfloat16")]
            exact, rounded = (net.run(case.inputs(net))[0].ravel() for net in nets)
            error = np.abs(rounded - exact).max() / np.abs(exact).max()
            cosine = exact @ rounded / np.linalg.norm(exact) / np.linalg.norm(rounded)
            print(f"{case.name:40} {error:.1e} of the largest output, cosine {cosine:.6f}")


if __name__ == "__main__":
    main()
