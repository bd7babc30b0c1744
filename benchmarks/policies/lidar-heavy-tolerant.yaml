version: 1
numerics: tolerant
budget: 15m
trial:
  command: python lidar.py --preset heavy --frames 512 --out result.json
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
outputs:
  - {path: result.json, compare: numeric, atol: 0.001}
knobs:
  - {arg: --batch-size, values: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]}
levers: {tolerance: 1%}
