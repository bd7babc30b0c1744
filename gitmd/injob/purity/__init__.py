"""Shows that a call of the program's depends only on what can be guarded, and changes only what can be repeated.

`call_tracer` follows a real call and notes each line that ran. `spelling` says which names those lines use. `snapshot`
holds all the long-lived state that such names can reach, and `arguments` the state that is new at each call. `effects`
repeats a call's stores and rebuilds its result.

Invariants:

1. Python reaches state only by a name, an index or a call. Every name that an executed line spells, or gives to
   `getattr` and its kin, is watched on every reachable object, whether present or missing. Containers are watched
   whole. Where code can read names that it does not spell, as through `__dict__`, every attribute is watched.
2. A function written in C may be called only if it is known to have no state of its own. A value that cannot be looked
   into makes the call unfit. Unknown always means unfit.
3. So two calls with equal arguments, under one snapshot, and with equal answers from tensors, run the same lines on the
   same values. The second may then be skipped, if its stores are repeated.
4. Following never raises into the program, never changes what it computes, and stops at the first obstacle.
"""
