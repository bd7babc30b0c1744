"""Sample continuations of seeded prompts from GPT-2 (random weights) with transformers' generate; writes the tokens."""

import argparse
import json
import time

import torch
from transformers import AutoModelForCausalLM, GPT2Config, set_seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="completions.json")
    args = parser.parse_args()

    set_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_config(GPT2Config()).to(device).eval()
    completions = []
    start = time.perf_counter()
    for index in range(args.batches):
        prompts = torch.randint(50000, (4, 16 + 8 * (index % 4))).to(device)
        output = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=args.new_tokens,
            max_new_tokens=args.new_tokens,
            do_sample=True,
            top_k=50,
            temperature=0.8,
            pad_token_id=model.config.eos_token_id,
        )
        completions += output[:, prompts.shape[1] :].tolist()
    seconds = time.perf_counter() - start
    with open(args.out, "w") as file:
        json.dump(completions, file)
    items = sum(map(len, completions))
    print(f"items={items} seconds={seconds:.3f} items_per_s={items / seconds:.1f}")


if __name__ == "__main__":
    main()
