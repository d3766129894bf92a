"""Fine-tune distilgpt2 from transformers on the text of Python's own help topics.

Press Ctrl-C at any time and run it again: it continues where it was, and ends with the same weights.
To start afresh, delete runs/gpt2. The first run downloads the model (350 MB). Needs: pip install transformers
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import stepwell as sw

NAME = "distilbert/distilgpt2"


def loaders(tokenizer, context, batch_size):
    """The text in windows of `context` tokens. The last twentieth is held out."""
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    windows = tokens.unfold(0, context, context)
    split = len(windows) * 19 // 20
    return DataLoader(windows[:split], batch_size, shuffle=True), DataLoader(windows[split:], batch_size)


def step(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--context", type=int, default=64, help="tokens in a window")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--root", default="runs/gpt2", help="the folder for logs, checkpoints and the tuned model")
    args = parser.parse_args()

    sw.seed_everything(0)
    torch.set_num_threads(1)  # The last bits of a sum depend on the number of threads.
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    train, held_out = loaders(tokenizer, args.context, args.batch_size)
    # from_pretrained leaves the model in evaluation mode, in which it would train without dropout.
    model = AutoModelForCausalLM.from_pretrained(NAME).train()
    schedule = partial(
        get_linear_schedule_with_warmup, num_warmup_steps=args.steps // 10, num_training_steps=args.steps
    )
    module = sw.wrap(
        model,
        step,
        torch.optim.AdamW(model.parameters(), lr=1e-4),
        scheduler={"scheduler": schedule, "interval": "step"},
        hparams={"pretrained": NAME, "steps": args.steps, "context": args.context, "batch_size": args.batch_size},
    )
    trainer = sw.Trainer(max_steps=args.steps, gradient_clip_val=1.0, limit_val_batches=8, default_root_dir=args.root)

    @trainer.on("train_batch.completed", every=max(args.steps // 10, 1))
    def report(event):
        trainer.print(f"step {trainer.global_step}: loss {trainer.callback_metrics['train_loss']:.3f}", flush=True)

    (before,) = trainer.validate(module, held_out, verbose=False)
    trainer.fit(module, train, ckpt_path="auto")
    (after,) = trainer.validate(module, held_out, verbose=False)
    if trainer.is_global_zero:
        model.save_pretrained(Path(args.root, "tuned"))
        tokenizer.save_pretrained(Path(args.root, "tuned"))
        print(f"held-out loss {before['val_loss']:.3f} before, {after['val_loss']:.3f} after")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.")
        sys.exit(130)
