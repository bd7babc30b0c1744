"""Train a small convolutional classifier with Lightning on seeded synthetic images; writes its weights."""

import argparse
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 128


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Dropout(0.25), nn.Linear(256, 10))

    def forward(self, images):
        return self.head(self.features(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def images(count):
    labels = torch.randint(10, (count,))
    return TensorDataset(torch.randn(count, 3, 32, 32) + 0.02 * labels.view(-1, 1, 1, 1), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="classifier.pt")
    args = parser.parse_args()

    L.seed_everything(args.seed, workers=True)
    train = DataLoader(images(200 * BATCH_SIZE), batch_size=BATCH_SIZE, shuffle=True)
    validation = DataLoader(images(10 * BATCH_SIZE), batch_size=BATCH_SIZE)
    model = Classifier()
    trainer = L.Trainer(
        max_steps=args.steps,
        devices=1,
        deterministic=True,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    start = time.perf_counter()
    trainer.fit(model, train, validation)
    seconds = time.perf_counter() - start
    with open(args.out, "wb") as file:
        torch.save(model.state_dict(), file)
    items = trainer.global_step * BATCH_SIZE
    print(f"items={items} seconds={seconds:.3f} items_per_s={items / seconds:.1f}")


if __name__ == "__main__":
    main()
