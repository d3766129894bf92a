"""Reinforcement learning: a policy learns to hold a drifting puck at the centre, from play that it collects itself.

Each batch is played by the policy as the last update left it. Stop the script at any time and run it again: it ends
with the same weights.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import stepwell as sw

GAMES, MOVES, DISCOUNT = 32, 16, 0.7


class Play:
    """An endless stream of batches, each the next few moves of games that go on from batch to batch."""

    read_ahead = False  # Or each batch would be played before the update from the batch before it.

    def __init__(self, policy):
        self.policy = policy
        self.places = torch.linspace(-1, 1, GAMES)

    def __iter__(self):
        while True:
            yield [torch.stack(each) for each in zip(*(self.move() for _ in range(MOVES)), strict=True)]

    @torch.no_grad()
    def move(self):
        seen = self.places
        action = self.policy(seen.to(self.policy.device)).sample().cpu()  # Left, stay or right.
        self.places = (seen + 0.2 * (action - 1) + 0.1 * torch.randn(GAMES)).clamp(-1, 1)
        return seen, action, -self.places.abs()

    # Earlier play can't be repeated with a later policy, so a checkpoint has to hold the games.
    def state_dict(self):
        return {"places": self.places}

    def load_state_dict(self, state):
        self.places = state["places"]


class Policy(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, places):
        return Categorical(logits=self.layers(places.unsqueeze(-1)))

    def training_step(self, batch, batch_idx):
        seen, actions, rewards = batch
        returns = rewards.clone()
        for move in reversed(range(MOVES - 1)):
            returns[move] += DISCOUNT * returns[move + 1]
        advantages = returns - returns.mean(1, keepdim=True)
        self.log("distance", -rewards.mean(), prog_bar=True)
        return -(self(seen).log_prob(actions) * advantages).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)

    def train_dataloader(self):
        return Play(self)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, help="of 20 updates each")
    parser.add_argument("--root", default="runs/reinforce", help="the folder for logs and checkpoints")
    args = parser.parse_args()

    sw.seed_everything(0)
    trainer = sw.Trainer(max_epochs=args.epochs, limit_train_batches=20, default_root_dir=args.root)
    trainer.fit(policy := Policy(), ckpt_path="auto")

    _, _, rewards = next(iter(Play(policy)))
    print(f"the puck ends {-rewards[-1].mean():.3f} from the centre")


if __name__ == "__main__":
    main()
