# An inference server: a setting is kept only if more requests a second finish within these limits.
#   gitm tune --policy serving.yaml -- vllm serve MODEL
# Every run starts the server anew, and keeping a setting takes at least 15 runs.
version: 1
name: chat
numerics: tolerant
budget: 2h
trial: {}
serving:
  requests: 400
  concurrency: 64
  input_tokens: 512
  output_tokens: 128
  ttft: {p95: 1s, p99: 2s}
  tpot: {p95: 40ms, p99: 60ms}
  drift: 10%                          # other batches give other last bits, and in the end other words
levers: {deny: [server-fp8-cache, server-fp8-weights]}    # these need a check of your own in `outputs`
