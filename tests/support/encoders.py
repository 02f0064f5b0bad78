"""Tiny encoders with random weights, in each family that the native runner computes."""

import string

import torch
import transformers

from tests.support import models

BODY = transformers.AutoModel
TEXT_HEAD = transformers.AutoModelForSequenceClassification
TOKEN_HEAD = transformers.AutoModelForTokenClassification

LABELS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
VOCAB_SIZE = 211
POSITIONS = 200

_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": POSITIONS,
    "id2label": dict(enumerate(LABELS)),
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_SIZES = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
FAMILIES = {
    "bert": _SIZES,
    "roberta": _SIZES | {"pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"pad_token_id": 4},
    "distilbert": {"dim": 48, "hidden_dim": 100, "n_layers": 2, "n_heads": 3},
    "mpnet": _SIZES | {"pad_token_id": 1},
    "modernbert": _SIZES | {"num_hidden_layers": 4, "local_attention": 20, "cls_token_id": 2, "sep_token_id": 3},
    "qwen3": _SIZES | {"num_key_value_heads": 1, "head_dim": 16},
}
ENCODERS = [name for name in FAMILIES if name != "qwen3"]


def save_encoder(folder, family="bert", auto_class=BODY, tokenizer=None, **changes):
    """Returns transformers' own model of what it saved."""
    config = transformers.AutoConfig.for_model(family, **_SHARED | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = models.randomize(auto_class.from_config(config, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    (tokenizer or word_pieces()).save_pretrained(folder)
    return model


def word_pieces(**options):
    """Most words are spelled out, a token for each letter."""
    letters = string.ascii_letters + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters), *".,!?", "in"]
    return transformers.BertTokenizer({word: i for i, word in enumerate(words)}, do_lower_case=False, **options)


def byte_pieces(**options):
    """Like RoBERTa's, it marks where a word starts and not where it goes on."""
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *string.ascii_letters, *".,!?", "Ġ", "Ġi", "Ġin", "ĠP", "an"]
    merges = [("Ġ", "i"), ("Ġi", "n"), ("Ġ", "P"), ("a", "n")]
    return transformers.RobertaTokenizer({word: i for i, word in enumerate(words)}, merges, **options)
