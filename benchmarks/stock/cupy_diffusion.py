"""Integrate the Gray-Scott reaction-diffusion equations with CuPy from a seeded state; writes the final fields."""

import argparse
import time

import cupy as cp
import numpy as np

FEED, KILL = 0.035, 0.06


def laplacian(field):
    return cp.roll(field, 1, 0) + cp.roll(field, -1, 0) + cp.roll(field, 1, 1) + cp.roll(field, -1, 1) - 4 * field


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15000)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="fields.npy")
    args = parser.parse_args()

    spots = np.random.default_rng(args.seed).random((args.size // 16, args.size // 16)) < 0.1
    v = cp.asarray(0.25 * np.kron(spots, np.ones((16, 16))), dtype=cp.float32)
    u = 1 - 2 * v
    start = time.perf_counter()
    for step in range(1, args.steps + 1):
        reaction = u * v * v
        u += 0.16 * laplacian(u) - reaction + FEED * (1 - u)
        v += 0.08 * laplacian(v) + reaction - (FEED + KILL) * v
        if step % 1000 == 0:
            print(f"step {step} mean {float(v.mean()):.4f}")
    fields = cp.asnumpy(cp.stack([u, v]))
    seconds = time.perf_counter() - start
    with open(args.out, "wb") as file:
        np.save(file, fields)
    print(f"items={args.steps} seconds={seconds:.3f} items_per_s={args.steps / seconds:.1f}")


if __name__ == "__main__":
    main()
