"""What gitmd and the code inside jobs share: the lever registry, the spool's messages, statistics and resource limits.

Invariants:

- These modules import only the standard library and each other, never PyTorch, so that gitmd can load them.
- They run on Python 3.9, like the rest of `gitmd/injob`.
"""
