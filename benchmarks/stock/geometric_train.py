"""Train a graph classifier with torch-geometric on seeded random graphs; writes its weights."""

import argparse
import os
import time

import torch
import torch.nn.functional as F
from torch_geometric import seed_everything
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool


class GCN(torch.nn.Module):
    def __init__(self, features, hidden, classes):
        super().__init__()
        self.conv1 = GCNConv(features, hidden)
        self.conv2 = GCNConv(hidden, hidden)
        self.conv3 = GCNConv(hidden, hidden)
        self.lin = torch.nn.Linear(hidden, classes)

    def forward(self, x, edge_index, batch):
        x = self.conv1(x, edge_index).relu()
        x = self.conv2(x, edge_index).relu()
        x = global_mean_pool(self.conv3(x, edge_index), batch)
        return self.lin(F.dropout(x, p=0.5, training=self.training))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="gcn.pt")
    args = parser.parse_args()

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    seed_everything(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dataset = FakeDataset(num_graphs=1024, avg_num_nodes=40, avg_degree=4, num_channels=32, num_classes=6, task="graph")
    loader = DataLoader(dataset, batch_size=64, shuffle=True)
    model = GCN(dataset.num_node_features, 128, dataset.num_classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    seen = 0
    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        model.train()
        total = 0.0
        for data in loader:
            data = data.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.x, data.edge_index, data.batch), data.y)
            loss.backward()
            optimizer.step()
            total += loss.item() * data.num_graphs
            seen += data.num_graphs
        if epoch % 10 == 0:
            print(f"epoch {epoch} loss {total / len(dataset):.4f}")
    seconds = time.perf_counter() - start
    with open(args.out, "wb") as file:
        torch.save(model.state_dict(), file)
    print(f"items={seen} seconds={seconds:.3f} items_per_s={seen / seconds:.1f}")


if __name__ == "__main__":
    main()
