"""Whether two runs wrote the same thing.

`equivalence` holds a run to the first baseline run. It pairs files with `names`, and gives those whose bytes differ to
`comparison`. Each format in `formats` reads a file as a stream of `parts`, so no comparison knows a format.

A wrong "same" is worse than any wrong "different". So a reader yields all that a program could load from the file, or
raises; and the only differences that are set aside are those that `stamps` and `durations` trace to the clock.
"""
