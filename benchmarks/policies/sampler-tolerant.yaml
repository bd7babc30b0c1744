# Two cold compilations now and then differ in a last bit, after which an exact policy keeps nothing.
version: 1
budget: 150s
numerics: tolerant
trial:
  command: python sampler.py --grids 2
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
outputs:
  - {path: rates.json, compare: numeric, atol: 0.000001}
