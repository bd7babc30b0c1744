"""The rest of a training step with less Python: optimizers, clipping, zeroing, unscaling and walks over a model.

Invariants:

- Most functions here stand for inner helpers, which PyTorch looks up at every call. So they reach optimizers,
  schedulers and imported names that are older than the lever, and PyTorch's own code still runs the hooks, closures and
  overrides around them. Only an optimizer with none of those takes the short way of `whole_step.py`.
- Nothing of the program's is kept between calls. Lists are gathered anew, a whole column at a time, which costs about
  what checking a cached list would. So nothing can go stale, and no tensor or module is kept alive.
- A function first only reads, and returns PASS for any case but the common one. What it then changes, it changes in
  one call under `as_program`, so an error of gitm's own never finds a step half done.
"""
