# Sweeps the program's own batch size, up to a latency budget.
# Batching changes the last digits of the scores, but not how many there are.
version: 1
name: weekly-detect
numerics: tolerant
budget: 5m
trial:
  command: python lidar.py --frames 512
  work: 'items=(\d+)'
  seconds: 'seconds=([\d.]+)'
outputs:
  - {path: detections.json, compare: numeric, atol: 0.001}
knobs:
  - {arg: --batch-size, values: [1, 4, 16, 64]}
latency: {max: 100ms, batch: --batch-size}    # one turn of a 10 Hz sensor
levers: {allow: []}
