"""Train a small BERT classifier (random weights) with the transformers Trainer on seeded tokens; writes its weights."""

import argparse
import os
import tempfile
import time

import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

BATCH_SIZE = 16


class Reviews(torch.utils.data.Dataset):
    def __init__(self, count, length=128):
        self.labels = torch.randint(2, (count,))
        self.mask = (torch.arange(length) < torch.randint(16, length + 1, (count, 1))).long()
        self.tokens = (torch.randint(1000, 20000, (count, length)) + 5000 * self.labels[:, None]) * self.mask

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "attention_mask": self.mask[index], "labels": self.labels[index]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="model.safetensors")
    args = parser.parse_args()

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    set_seed(args.seed, deterministic=True)
    config = BertConfig(hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048)
    model = BertForSequenceClassification(config)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            output_dir=folder,
            max_steps=args.steps,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=5e-5,
            weight_decay=0.01,
            logging_steps=100,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=args.seed,
        )
        trainer = Trainer(model=model, args=settings, train_dataset=Reviews(4096))
        start = time.perf_counter()
        result = trainer.train()
        seconds = time.perf_counter() - start
    save_file(model.state_dict(), args.out)
    items = result.global_step * BATCH_SIZE
    print(f"items={items} seconds={seconds:.3f} items_per_s={items / seconds:.1f}")


if __name__ == "__main__":
    main()
