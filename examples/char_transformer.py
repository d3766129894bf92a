"""A transformer that learns to continue Python's own help text, one character at a time.

Its training data is an endless stream, so the run is counted in steps: `max_steps`, a validation every so many
batches, and a learning rate that changes with each update. It also accumulates and clips gradients.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import stepwell as sw

TEXT = "\n".join(topics.values())
ALPHABET = sorted(set(TEXT))
CODES = {character: code for code, character in enumerate(ALPHABET)}
ACCUMULATE = 2


def encode(text):
    return torch.tensor([CODES[character] for character in text])


class RandomPassages:
    """Batches of passages from anywhere in the text, without end. Any iterable will do as a loader."""

    def __init__(self, codes, length, batch_size):
        self.passages, self.batch_size = codes.unfold(0, length, 1), batch_size
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        while True:
            yield self.passages[torch.randint(len(self.passages), (self.batch_size,), generator=self.generator)]

    # With these two, a resumed run goes straight to its place instead of replaying the stream.
    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class CharTransformer(sw.Module):
    def __init__(self, width=96, layers=2, context=64, lr=5e-3):
        super().__init__()
        self.save_hyperparameters()
        self.characters = nn.Embedding(len(ALPHABET), width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(ALPHABET)))

    def forward(self, codes):
        length = codes.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=self.device)
        hidden = self.characters(codes) + self.places.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)

    def loss(self, passages):
        return F.cross_entropy(self(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())

    def training_step(self, passages, batch_idx):
        loss = self.loss(passages)
        self.log("train_bits", loss / math.log(2), prog_bar=True)
        return loss

    def validation_step(self, passages, batch_idx):
        self.log("val_bits", self.loss(passages) / math.log(2), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def continue_text(self, text, characters, temperature=0.7):
        for _ in range(characters):
            logits = self(encode(text[-self.hparams.context :]).unsqueeze(0).to(self.device))[0, -1]
            text += ALPHABET[torch.multinomial(F.softmax(logits / temperature, 0), 1)]
        return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="optimizer updates")
    parser.add_argument("--width", type=int, default=96, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=64, help="the characters that it looks back on")
    parser.add_argument("--root", default="runs/char_transformer", help="the folder for logs and checkpoints")
    args = parser.parse_args()

    sw.seed_everything(0)
    codes, length = encode(TEXT), args.context + 1
    held_out = len(codes) // 20
    training = RandomPassages(codes[:-held_out], length, batch_size=16)
    validation = DataLoader(codes[-held_out:].unfold(0, length, length), batch_size=64)

    model = CharTransformer(args.width, args.layers, args.context)
    trainer = sw.Trainer(
        max_steps=args.steps,
        val_check_interval=250 * ACCUMULATE,  # This counts batches, and max_steps counts updates.
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=1.0,
        default_root_dir=args.root,
    )
    trainer.fit(model, training, validation, ckpt_path="auto")

    (metrics,) = trainer.validate(model, validation, verbose=False)
    print(model.eval().continue_text("The ", 300))
    print(f"validation: {metrics['val_bits']:.2f} bits a character")


if __name__ == "__main__":
    main()
