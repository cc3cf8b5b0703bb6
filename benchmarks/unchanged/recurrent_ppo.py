"""sb3-contrib's RecurrentPPO on CartPole, with all its defaults: two LSTMs of 256 units. Rollouts are timed too."""

import argparse
import copy
import io

from sb3_contrib import RecurrentPPO
from serving import serve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gradients", help="the file for those of the first step")
parser.add_argument("--load", action="store_true", help="train a model that was saved and loaded")
args = parser.parse_args()

model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")
if args.load:
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    model = RecurrentPPO.load(file, model.get_env(), device="cpu")
initial = copy.deepcopy(model.get_parameters())


def train() -> None:
    model.set_parameters(copy.deepcopy(initial))  # so that the episodes are as long in every turn
    model.set_random_seed(0)
    model.learn(2 * model.n_steps)


serve(train, args.gradients)
