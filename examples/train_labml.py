"""Trains labml-nn's GPT-2 LoRA model on a text file, compares it with the base on held-out text, and uploads it.

Install labml-nn with `pip install --no-deps labml-nn`: its GPT-2 needs only torch.
"""

import torch
from labml_nn.lora.gpt2 import GPTModel
from transformers import AutoTokenizer, GPT2LMHeadModel

from training import DEVICE, Trainer, add_upload_option, options, upload

# Hugging Face's names, and labml's for the same modules.
NAMES = {
    "transformer.wte": "token_embedding",
    "transformer.wpe": "position_embedding",
    "transformer.ln_f": "final_norm",
    "transformer.h": "blocks",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn.qkv_projection",
    "attn.c_proj": "attn.output_projection",
    "mlp.c_fc": "ffn.linear_in",
    "mlp.c_proj": "ffn.linear_out",
}


def pretrained(source: str, rank: int) -> GPTModel:
    base = GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32)
    model = GPTModel(
        d_model=base.config.n_embd,
        n_heads=base.config.n_head,
        n_layers=base.config.n_layer,
        n_positions=base.config.n_positions,
        layer_norm_epsilon=base.config.layer_norm_epsilon,
        vocab_size=base.config.vocab_size,
        r=rank,
    )
    weights = model.state_dict()
    for key, value in base.state_dict().items():
        for theirs, ours in NAMES.items():
            key = key.replace(theirs, ours)
        # Hugging Face's GPT-2 stores a block's matrices transposed.
        weights[key] = value.T if key.startswith("blocks") and value.ndim == 2 else value
    model.load_state_dict(weights)
    return model


def main() -> None:
    parser = options(__doc__, name="my-labml-adapter")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2: a hub name or a folder")
    add_upload_option(parser)
    args = parser.parse_args()

    trainer = Trainer(args, AutoTokenizer.from_pretrained(args.model))
    model = pretrained(args.model, args.rank).to(DEVICE)
    # labml leaves the norms trainable. Frozen, they need no saving, and the LoRA tensors alone are the whole adapter.
    for key, parameter in model.named_parameters():
        parameter.requires_grad = "lora_" in key
    trainer.report(model, "base")
    trainer.fit(model)
    trainer.report(model, "adapter")

    file = args.out / f"{args.name}.pt"
    args.out.mkdir(parents=True, exist_ok=True)
    torch.save({key: value.cpu() for key, value in model.state_dict().items() if "lora_" in key}, file)
    upload(file, args)


if __name__ == "__main__":
    main()
