"""The model that every back-end is tested on: a random Llama whose tokens are bytes."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import save_tiny

VOCAB_SIZE = 259
WINDOW = 256
EOS = 2


def save_tiny_checkpoint(folder, model_type="llama", **overrides):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}",
    ).save_pretrained(folder)
    return save_tiny(folder, model_type, vocab_size=VOCAB_SIZE, **overrides)


def save_as_engine(checkpoint, folder, *, tp_size=1, **limits):
    """What trtllm-build would make of a checkpoint, with the tokenizer beside it, as the double reads it."""
    shutil.copytree(checkpoint, folder)
    for rank in range(tp_size):
        shutil.copy(folder / "model.safetensors", folder / f"rank{rank}.engine")
    (folder / "model.safetensors").unlink()
    pretrained = json.loads((folder / "config.json").read_text()) | {"mapping": {"tp_size": tp_size, "pp_size": 1}}
    build = {"max_seq_len": WINDOW, "max_input_len": WINDOW, "max_num_tokens": 8192, "max_batch_size": 64}
    config = {
        "version": "1.2.1",
        "pretrained_config": pretrained,
        "build_config": build | {"plugin_config": {}} | limits,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
