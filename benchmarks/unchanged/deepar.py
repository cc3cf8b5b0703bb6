"""pytorch-forecasting's DeepAR under Lightning: two LSTM layers, 60 steps of history and 20 ahead, batches of 128."""

import argparse
import itertools

import lightning.pytorch as pl
from pytorch_forecasting import DeepAR, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from serving import serve
from torch.utils.data import DataLoader

BATCHES = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gradients", help="the file for those of the first step")
parser.add_argument("--units", type=int, default=30)
parser.add_argument("--loader", action="store_true", help="assemble the batches during training, and not before")
args = parser.parse_args()

pl.seed_everything(0, verbose=False)
dataset = TimeSeriesDataSet(
    generate_ar_data(seasonality=10.0, timesteps=400, n_series=100, seed=0),
    time_idx="time_idx",
    target="value",
    group_ids=["series"],
    time_varying_unknown_reals=["value"],
    max_encoder_length=60,
    max_prediction_length=20,
)
batches = dataset.to_dataloader(train=True, batch_size=128, num_workers=0)
if not args.loader:
    batches = DataLoader(list(itertools.islice(batches, BATCHES)), batch_size=None)
model = DeepAR.from_dataset(dataset, hidden_size=args.units, rnn_layers=2, optimizer="adam")


def train() -> None:
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, limit_train_batches=BATCHES, limit_val_batches=0, **quiet)
    trainer.fit(model, batches)


serve(train, args.gradients)
