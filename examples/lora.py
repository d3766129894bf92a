"""Train a LoRA adapter for distilgpt2 on a shuffled stream of text, until a budget of tokens is spent.

Stop it at any time, with Ctrl-C or as a cluster would, with SIGTERM. The same command then goes on where it was, and
ends with the same adapter. To start afresh, delete runs/lora. The first run downloads the model (350 MB).
Needs: pip install transformers peft datasets
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, Throughput
from stepwell.checkpoints import SaveTrainedOnly

NAME = "distilbert/distilgpt2"


def paragraphs():
    """Python's own help topics, which stand in for `load_dataset(..., streaming=True)`, and some to validate on."""
    texts = [text for topic in sorted(topics) for text in topics[topic].split("\n\n") if len(text.split()) > 4]
    held_out = [{"text": text} for text in texts[::100]]
    rest = Dataset.from_dict({"text": [text for at, text in enumerate(texts) if at % 100]})
    return rest.to_iterable_dataset(num_shards=8).shuffle(seed=0, buffer_size=500), held_out


def collate(tokenizer, context, examples):
    texts = [each["text"] for each in examples]
    return dict(tokenizer(texts, truncation=True, max_length=context, padding=True, return_tensors="pt"))


def step(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = model(**batch, labels=labels, use_cache=False).loss
    # The loss is a mean over the tokens that are predicted: all but the padding, and each paragraph's first.
    return {"loss": loss, "loss_weight": (labels[:, 1:] != -100).sum()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, default=20_000, help="the budget")
    parser.add_argument("--context", type=int, default=64, help="the most tokens of a paragraph")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--root", default="runs/lora", help="the folder for logs, checkpoints and the adapter")
    args = parser.parse_args()

    sw.seed_everything(0)
    torch.set_num_threads(1)  # The last bits of a sum depend on the number of threads.
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    stream, held_out = paragraphs()
    batches = partial(DataLoader, batch_size=args.batch_size, collate_fn=partial(collate, tokenizer, args.context))
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    # from_pretrained leaves the model in evaluation mode, in which it would train without dropout.
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    module = sw.wrap(model, step, optimizer, hparams={"context": args.context})

    counter = Throughput(max_tokens=args.tokens)
    trainer = sw.Trainer(
        max_epochs=-1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        callbacks=[counter, ModelCheckpoint(every_n_train_steps=20, save_last=True)],
        plugins=SaveTrainedOnly(),
        resume="strict",
        log_every_n_steps=5,
        default_root_dir=args.root,
    )

    @trainer.on("train_batch.completed", every="2 steps")
    def report(event):
        trainer.print(f"step {trainer.global_step}: {counter.tokens} tokens", flush=True)

    stream = split_dataset_by_node(stream, trainer.global_rank, trainer.world_size)
    trainer.fit(module, batches(stream, num_workers=2), batches(held_out), ckpt_path="auto")
    (result,) = trainer.validate(module, batches(held_out), verbose=False)
    if trainer.is_global_zero:
        # peft.AutoPeftModelForCausalLM.from_pretrained loads this folder, and so does transformers.
        model.save_pretrained(Path(args.root, "adapter"))
        print(f"{counter.tokens} tokens in {trainer.global_step} steps, held-out loss {result['val_loss']:.4f}")


if __name__ == "__main__":
    main()
