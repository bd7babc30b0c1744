version: 1
trial:
  command: python sampler.py --grids 3
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
