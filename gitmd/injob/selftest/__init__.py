"""Tests what each lever assumes of a PyTorch, in a process of its own that sees no GPU.

`startup.release_check` starts it. Invariants:

1. It runs none of the program's code, and writes only its findings.
2. Each lever is tested in a fork of its own, so a failure or a crash switches off only that lever.
3. Only what is sure to happen again is remembered. A test that was killed or ran out of time has found nothing.
"""
