version: 1
trial:
  command: ./stencil 2000
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
