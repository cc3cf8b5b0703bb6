"""Train a small Mamba block through Scan, to recall the last marked symbol of a sequence.

The block is written as one step, as for inference. Scan runs that step over whole sequences, forward and backward, so
the model needs no second, parallel form for training.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rnnl.frontends.torch import Scan

T, N = 32, 32
SYMBOLS = 8  # each has a plain token and a marked one
WIDTH, CHANNELS, ORDER, TAPS, RANK = 16, 32, 8, 4, 2  # ORDER is the size of each channel's state
UPDATES = 200

State = tuple[Tensor, Tensor]  # the convolution's last inputs, and the (N, CHANNELS, ORDER) memory


class Mamba(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.expand = nn.Linear(WIDTH, 2 * CHANNELS)
        self.convolution = nn.Conv1d(CHANNELS, CHANNELS, TAPS, groups=CHANNELS)
        self.select = nn.Linear(CHANNELS, RANK + 2 * ORDER)
        self.interval = nn.Linear(RANK, CHANNELS)
        self.log_rates = nn.Parameter(torch.linspace(-3, 1, ORDER).repeat(CHANNELS, 1))
        self.skip = nn.Parameter(torch.ones(CHANNELS))
        self.contract = nn.Linear(CHANNELS, WIDTH)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        recent, memory = state
        u, gate = self.expand(x).chunk(2, -1)
        window = torch.cat([recent, u.unsqueeze(2)], 2)
        u = F.silu(self.convolution(window).squeeze(2))
        low, write, read = self.select(u).split([RANK, ORDER, ORDER], -1)
        delta = F.softplus(self.interval(low) - 1)
        decay = torch.exp(-delta.unsqueeze(2) * self.log_rates.exp())
        memory = decay * memory + torch.einsum("nc,nk->nck", delta * u, write)
        y = torch.einsum("nck,nk->nc", memory, read) + self.skip * u
        return x + self.contract(y * F.silu(gate)), (window[:, :, 1:], memory)


def examples(count: int) -> tuple[Tensor, Tensor]:
    """Tokens, of which about one in eight is marked, and at each step the last marked symbol."""
    symbols, is_marked = torch.randint(SYMBOLS, (T, count)), torch.rand(T, count) < 1 / 8
    is_marked[0] = True
    latest = (torch.arange(T)[:, None] * is_marked).cummax(0).values
    return symbols + SYMBOLS * is_marked, symbols.gather(0, latest)


def initial(count: int) -> State:
    return torch.zeros(count, CHANNELS, TAPS - 1), torch.zeros(count, CHANNELS, ORDER)


def main() -> None:
    torch.manual_seed(0)
    embedding, scan, head = nn.Embedding(2 * SYMBOLS, WIDTH), Scan(Mamba()), nn.Linear(WIDTH, SYMBOLS)
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, scan, head]).parameters(), lr=0.02)
    for _ in range(UPDATES):
        tokens, answers = examples(N)
        y, _ = scan(embedding(tokens), initial(N))
        optimizer.zero_grad()
        torch.autograd.backward(F.cross_entropy(head(y).flatten(0, 1), answers.flatten()))
        optimizer.step()

    tokens, answers = examples(256)
    with torch.no_grad():
        whole, _ = scan(embedding(tokens), initial(256))
        state, steps = initial(256), []
        for x in embedding(tokens):
            y, state = scan.cell(x, state)  # the same block, in plain PyTorch
            steps.append(y)
        for name, y in (("accuracy", whole), ("one step at a time", torch.stack(steps))):
            print(f"{name}: {(head(y).argmax(-1) == answers).float().mean():.1%}")


if __name__ == "__main__":
    main()
