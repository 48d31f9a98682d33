"""Trains a LoRA on a text file with PEFT, compares it with the base on held-out text, and uploads it."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from training import DEVICE, Trainer, add_upload_option, options, upload


def main() -> None:
    parser = options(__doc__, name="my-adapter")
    parser.add_argument("--model", default="openai-community/gpt2", help="the base model: a hub name or a folder")
    add_upload_option(parser)
    args = parser.parse_args()

    trainer = Trainer(args, AutoTokenizer.from_pretrained(args.model))
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    trainer.report(base, "base")

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=args.rank,
        lora_alpha=2 * args.rank,
        target_modules="all-linear",
        fan_in_fan_out=base.config.model_type == "gpt2",
    )
    model = get_peft_model(base, config)
    trainer.fit(model)

    # float16 halves the file. Rounding first makes the report describe what is saved.
    halves = {key: value.half() for key, value in model.state_dict().items() if "lora_" in key}
    model.load_state_dict(halves, strict=False)
    trainer.report(model, "adapter")
    model.save_pretrained(args.out / args.name, state_dict=halves)
    upload(args.out / args.name, args)


if __name__ == "__main__":
    main()
