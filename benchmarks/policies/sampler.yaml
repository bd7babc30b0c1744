version: 1
budget: 150s
trial:
  command: python sampler.py --grids 2
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
