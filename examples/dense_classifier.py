"""Matrix product, row add, sigmoid and softmax: a classifier of 784 features into 10 synthetic classes."""

import torch

import stridewise as sw


def main(device: str) -> None:
    torch.manual_seed(0)
    centres, labels = torch.randn(10, 784), torch.randint(10, (25, 32))
    batches = (centres[labels] + 3 * torch.randn(25, 32, 784)).to(device)
    model = torch.nn.Sequential(sw.nn.Linear(784, 100, activation="sigmoid"), sw.nn.Linear(100, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x, label in zip(batches, labels.to(device), strict=True):
        probabilities = sw.softmax(model(x), dim=-1)
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(probabilities.log(), label).backward()
        optimizer.step()
    accuracy = (probabilities.argmax(-1) == label).float().mean().item()
    print(f"accuracy on the last batch, before training on it: {accuracy:.0%}")
    assert accuracy > 0.9


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
