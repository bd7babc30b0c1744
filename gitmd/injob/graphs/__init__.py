"""The `graphs` lever: replays regions of a program as CUDA graphs. A region is any call of a Python function.

`survey` finds the functions that take the host's time, and `trampoline` puts the lever in front of them. A `region`
follows its calls until `purity` can guard them. `recorder` notes the operators of one call on an `op_tape`, which
`graphed_tape` captures. `graphed_call` adds the call's stores and its place in autograd; `stages` and `backward` give
it a backward pass. `builder` makes and checks all this.

Words: a *plan* replays one kind of call, and is good while one *state* holds. A *stage* is the part of a call's
backward pass that becomes one node. A *use* is an edge that leaves a stage. Saved values are *resident* while they lie
in the graph's own memory. A run is *unseen* if all that it changes is put back.

Invariants:

1. A graph is captured from a tape, never from the program, since libraries take other paths during a capture. It runs
   the same operators, on the same values, in the same order, with the same random stream.
2. Before every replay, all that the call's Python can read is compared with what it read when it was recorded. What it
   read from tensors is compared on the GPU. If anything differs, all is put back and the program's own code runs.
3. The program's code runs exactly once for each of its calls, as far as it can tell: a recorded call is undone only if
   it has been shown to change nothing but what can be put back.
4. The program never holds the graphs' memory. It gets fresh tensors, with the strides and sharing that it expects.
5. Autograd gets one gradient for each use of a tensor, in its own order, so sums round as before. A backward pass that
   no graph fits runs PyTorch's own nodes, on the values that the replay saved.
6. The allocator can take the graphs' working memory back at any moment, so whatever allocates does so before it asks
   whether a graph is lost. Saved values that are lost are computed again only from the weights that the replay read.
7. If the call waited for the GPU, a replay returns only when all earlier work is done. A program that copies with
   `non_blocking` may rely on such a wait without knowing it.
8. An error of gitm's ends a region or the lever, and never reaches the program.
"""
