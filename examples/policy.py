"""Train a recurrent policy by REINFORCE, on episodes that end at any time.

An agent sees a cue, walks down a corridor of random length, and must then turn the way that the cue said. Each row of
a rollout holds several episodes, and `resets` cuts the state between them, so one call trains on all of it.
"""

# First, as it keeps NumPy's BLAS to one thread.
from train import Adam  # isort: skip

import numpy as np
from pronounce import Array

import rnnl
from rnnl import ops

T, N, H = 32, 64, 16  # the steps of a rollout, mazes, hidden units
UPDATES, TRIALS = 80, 10  # rollouts to learn from, and to be scored on
SIGHTS = LEFT_CUE, RIGHT_CUE, CORRIDOR, JUNCTION = range(4)


@rnnl.Cell
def policy(sight: Array, h: Array, w: dict[str, Array]) -> tuple[Array, Array]:
    """Its output is the chance of turning right."""
    gate, candidate = np.split(np.concatenate([sight, h], -1) @ w["kernel"], 2, -1)
    h = h + ops.sigmoid(gate - 1) * (np.tanh(candidate) - h)
    return ops.sigmoid(h @ w["head"]), h


class Mazes:
    """N of them. Each begins a new episode as soon as its agent has turned."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.cue, self.distance, self.fresh = rng, np.zeros(N, int), np.zeros(N, int), np.ones(N, bool)

    def observe(self) -> tuple[Array, Array]:
        """What each agent sees, and whether its episode has just begun."""
        self.cue = np.where(self.fresh, self.rng.choice([LEFT_CUE, RIGHT_CUE], N), self.cue)
        self.distance = np.where(self.fresh, self.rng.integers(2, 10, N), self.distance - 1)
        sights = np.where(self.fresh, self.cue, np.where(self.distance, CORRIDOR, JUNCTION))
        return np.eye(len(SIGHTS), dtype=np.float32)[sights], self.fresh

    def act(self, right: Array) -> Array:
        """The rewards: 1 or -1 at a junction, and elsewhere 0."""
        self.fresh = self.distance == 0
        rewards: Array = self.fresh * np.where(right == (self.cue == RIGHT_CUE), 1, -1)
        return rewards


def train(remembers: bool) -> float:
    """The share of correct turns afterwards. Without memory, the state is reset at every step."""
    rng = np.random.default_rng(0)
    shapes = {"kernel": (len(SIGHTS) + H, 2 * H), "head": (H, 1)}
    weights = {name: rng.standard_normal(shape, np.float32) * 0.3 for name, shape in shapes.items()}
    mazes, adam, h, scores = Mazes(rng), Adam(weights), np.zeros((N, H), np.float32), []
    for update in range(UPDATES + TRIALS):
        initial, steps = h, []
        for _ in range(T):
            sight, fresh = mazes.observe()
            reset = fresh | (not remembers)
            chance, h = policy.scan(sight[None], h, weights, resets=reset[None])
            right = rng.random(N) < chance[0, :, 0]
            steps.append((sight, reset, right, mazes.act(right)))
        sights, resets, rights, rewards = map(np.stack, zip(*steps))
        if update >= UPDATES:
            scores += list(rewards[rewards != 0] > 0)
            continue
        (chances, _), pullback = policy.vjp(sights, initial, weights, resets=resets)
        # The loss is -reward * log(the chance of the action taken).
        slopes = -rewards[..., None] / np.where(rights[..., None], chances, chances - 1)
        adam.step(pullback(slopes / (T * N), None)[2], rate=0.03)
    return float(np.mean(scores))


if __name__ == "__main__":
    print(f"recurrent: {train(remembers=True):.1%} of the turns follow the cue")
    print(f"memoryless: {train(remembers=False):.1%}")
