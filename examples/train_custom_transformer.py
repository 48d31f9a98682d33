"""Trains a small custom_transformer from scratch on a text file, then a LoRA on top of it, and saves both."""

import shlex

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from custom_transformer import CustomConfig, MainModel
from training import DEVICE, Trainer, options

SAMPLE_TOKENS = 24


def show_greedy_text(model: MainModel | PeftModel, tokenizer: PreTrainedTokenizerBase, prompt: str, label: str) -> None:
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(DEVICE)
    new = model.generate(ids, max_new_tokens=SAMPLE_TOKENS, do_sample=False)[0, ids.shape[1] :]
    print(f"Greedy text of the {label}: {tokenizer.decode(new)!r}")


def main() -> None:
    parser = options(__doc__, name="tuned")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="ROMEO:", help="what both models continue at the end")
    parser.set_defaults(steps=100, learning_rate=5e-3)
    args = parser.parse_args()
    folder = args.out / "custom_transformer"

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    trainer = Trainer(args, tokenizer)
    config = CustomConfig(
        dim=128, hidden_dim=384, head_dim=32, seq_len=max(256, args.length), num_layers=2, vocab_size=len(tokenizer)
    )
    base = MainModel(config).to(DEVICE)
    trainer.fit(base, "Training the base")
    trainer.report(base, "base")
    show_greedy_text(base, tokenizer, args.prompt, "base")
    base.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")

    lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = get_peft_model(MainModel.from_pretrained(folder / "base").to(DEVICE), lora)
    trainer.fit(model, "Training the adapter")
    trainer.report(model, "adapter")
    show_greedy_text(model, tokenizer, args.prompt, "adapter")
    model.save_pretrained(folder / "adapters" / args.name)

    serve = ["--model", str(folder / "base"), "--preload", str(folder / "adapters"), "--store", str(folder / "uploads")]
    generate = [args.prompt, "--adapter", args.name, "--temperature", "0", "--max-tokens", str(SAMPLE_TOKENS)]
    print("\nServe both, and ask for the same text:")
    print(f"  lorakeet serve {shlex.join(serve)}\n  lorakeet generate {shlex.join(generate)}")


if __name__ == "__main__":
    main()
