"""Poisson's equation on deformed spectral elements, solved by default and with Jacobi. The times include the set-up."""

import argparse
import time

import numpy as np
from helmholtz import bend
from timing import row, table

import ust_dist as ud


def source(x, y, z):
    return np.exp(x) * np.cos(3 * y) + z


def timed_solves(side, order, precond, options):
    """The solution, and the seconds of the first solve with a new operator and of a second one."""
    mesh = ud.sem.box((side,) * 3, deform=bend)
    with ud.sem.helmholtz(mesh, order, h2=0, device=options.device) as H:
        b = H.rhs(source)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            solution = ud.solve(H, b, precond=precond, rtol=options.rtol)
            seconds.append(time.perf_counter() - start)
        return solution, *seconds


def compare(side, order, options):
    timed_solves(side, order, "auto", options)  # compiles the kernels of both
    default, first, again = timed_solves(side, order, "auto", options)
    jacobi, jacobi_first, _ = timed_solves(side, order, "jacobi", options)
    wanted = jacobi.x.gather()
    difference = np.linalg.norm(default.x.gather() - wanted) / np.linalg.norm(wanted)
    if not difference < 100 * options.rtol:
        raise SystemExit(f"The answers on {side**3:,} elements of order {order} differ by {difference:.1e}.")
    sizes = order, f"{side**3:,}", f"{len(wanted):,}"
    ours = default.precond, default.iterations, f"{first:.2f}", f"{again:.2f}"
    row(*sizes, *ours, jacobi.iterations, f"{jacobi_first:.2f}", f"{jacobi_first / first:.1f}", f"{difference:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, nargs="+", default=[7])
    parser.add_argument("--sides", type=int, nargs="+", default=[4, 8, 16, 20], help="the elements along an edge")
    parser.add_argument("--rtol", type=float, default=1e-8)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    ours = "<Default ends with", "Iterations", "s", "s again"
    table("Order", "Elements", "Unknowns", *ours, "Jacobi's iterations", "Jacobi's s", "Times as fast", "Difference")
    for order in options.orders:
        for side in options.sides:
            compare(side, order, options)


if __name__ == "__main__":
    main()
