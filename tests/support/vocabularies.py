"""Small tokenizers of the kinds that GPT-2's and SmolLM2's are not, saved as real models ship theirs."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "The lorikeet is a small parrot with a brush on its tongue, and it feeds on the nectar of flowers.",
    "They fly in loud flocks at dawn and at dusk. Hello there, says one; hello world, says the other!",
    "You are a helpful assistant. What is 12 + 30? The answer is yes or no: [INST] café [/INST]",
]
SENTENCEPIECE_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% elif message.role == 'assistant' %}{{ message.content | trim }}{{ eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are known.') }}{% endif %}{% endfor %}"
)


def save_sentencepiece(folder, **config):
    """Llama 2's kind: a space is ▁, one is put before the text, and an unknown character is spelled in bytes."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {name: token for token, name in enumerate(names)}
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    defaults = {"tokenizer_class": "LlamaTokenizer", "chat_template": SENTENCEPIECE_TEMPLATE}
    return _save(tokenizer, folder, named | defaults | config)


def save_wordpiece(folder):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    trainer = trainers.WordPieceTrainer(vocab_size=120, special_tokens=["[UNK]"], show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.enable_truncation(8)  # left in many published files, and off by default in transformers
    return _save(tokenizer, folder, {"tokenizer_class": "PreTrainedTokenizerFast"})


def _save(tokenizer, folder, config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer.get_vocab_size()
