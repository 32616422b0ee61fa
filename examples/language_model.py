"""Fine-tunes a small pretrained language model with Hugging Face's Trainer.

    pip install ".[examples]"
    torchrun --nproc-per-node 2 examples/language_model.py

The text is the language reference that comes with Python. What the program saves is an ordinary
model, which `AutoModelForCausalLM.from_pretrained("runs/language_model")` loads without syncnorm.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import syncnorm

LENGTH, HELD_OUT = 64, 8  # the tokens in a sample, and the samples that aren't trained on


def read_samples(tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Tensor]]:
    # Topics repeat each other's paragraphs, which would put held-out text into training.
    paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH).clone()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with Trainer.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="runs/language_model")
    args = parser.parse_args()

    # Trainer can start the ranks by itself. These lines also let two ranks share one GPU.
    device = syncnorm.init_distributed()
    on_gpu = device.type == "cuda"
    if on_gpu:
        os.environ["LOCAL_RANK"] = str(device.index)  # Trainer takes this for the GPU's number

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    samples = read_samples(tokenizer)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = syncnorm.convert(model, fuse=True, out_dtype="autocast")  # the one line that you add

    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        learning_rate=1e-4,
        bf16=on_gpu,
        use_cpu=not on_gpu,  # or each rank on the CPU would train a model of its own
        ddp_find_unused_parameters=False,
        eval_on_start=True,  # evaluate() before train() would leave the model without DDP
        save_strategy="no",
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=samples[HELD_OUT:],
        eval_dataset=samples[:HELD_OUT],
        data_collator=default_data_collator,  # the samples need no padding
        processing_class=tokenizer,  # so that it is saved too
    )
    trainer.train()
    before = trainer.state.log_history[0]["eval_loss"]
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    if trainer.is_world_process_zero():
        print(syncnorm.report(model))
        print(f"held-out loss on {settings.world_size} ranks: {before:.4f} -> {after:.4f}")
        print(f"saved in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
