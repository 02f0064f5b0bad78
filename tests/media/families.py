"""A tiny random checkpoint of each family that takes images or sounds."""

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from rollserve.handlers.checkpoint.processor import processor_class
from tests.backends.tiny import save_tiny_checkpoint
from tests.support import media, models
from tests.support.cases import GEMMA3

TEXT = models.TINY | {"vocab_size": 320, "hidden_size": 96, "max_position_embeddings": 1024, "eos_token_id": None}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
TOWER |= {"image_size": 32, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "embed_dim": 16, "intermediate_size": 16, "num_heads": 1}
QWEN = {"text_config": {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}}
QWEN_PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN3 = {
    "text_config": {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]},
    },
    "vision_config": QWEN_TOWER | {"depth": 2, "out_hidden_size": 96, "deepstack_visual_indexes": [0, 1]},
}
CLIP = {"vision_config": TOWER | {"model_type": "clip_vision_model", "hidden_act": "gelu"}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": 32}
PATCHES = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
GRIDS = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
SQUARE = {"size": {"height": 32, "width": 32}}
TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
IDEFICS = "<image>", "<image>", {"scale_factor": 4, "pad_token_id": 0}
# The template's placeholder, the token that stands for a vector, the config, the encoder's inputs, and the processor.
FAMILIES = {
    "llava": ("<image>", "<image>", CLIP, ("CLIPImageProcessorPil", CROPPED), PATCHES),
    "gemma3": (
        *("<start_of_image>", "<image_soft_token>", {"text_config": GEMMA3, "mm_tokens_per_image": 16}),
        *(("Gemma3ImageProcessorPil", SQUARE), {"image_seq_length": 16}),
    ),
    "idefics3": (*IDEFICS, ("Idefics3ImageProcessorPil", TILES), {"image_seq_len": 4}),
    "smolvlm": (*IDEFICS, ("SmolVLMImageProcessorPil", TILES), {"image_seq_len": 4}),
    "qwen2_vl": (
        *(QWEN_PLACE, "<|image_pad|>", QWEN | {"vision_config": QWEN_TOWER | {"hidden_size": 96}}),
        *(("Qwen2VLImageProcessorPil", {}), {}),
    ),
    "qwen2_5_vl": (
        *(QWEN_PLACE, "<|image_pad|>", QWEN | {"vision_config": QWEN_TOWER | {"out_hidden_size": 96}}),
        *(("Qwen2VLImageProcessorPil", {}), {}),
    ),
    "qwen3_vl": (*(QWEN_PLACE, "<|image_pad|>", QWEN3, ("Qwen2VLImageProcessorPil", {"patch_size": 16}), {}),),
    "llava_next": (*("<image>", "<image>", CLIP | GRIDS, ("LlavaNextImageProcessorPil", CROPPED | GRIDS), PATCHES),),
    "qwen2_audio": (
        *("<|audio_bos|><|AUDIO|><|audio_eos|>", "<|AUDIO|>"),
        {"audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 16}},
        *(("WhisperFeatureExtractor", {"feature_size": 128}), {}),
    ),
}
NAMED_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
OTHER_TOKENS = ["<image>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<|AUDIO|>"]
OTHER_TOKENS += ["<|audio_bos|>", "<|audio_eos|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
OTHER_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def save_family(folder, family, **text):
    place, token, own, (inputs, inputs_options), options = FAMILIES[family]
    named = {"extra_special_tokens": NAMED_TOKENS} if family == "gemma3" else {}
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_checkpoint(folder), **named)
    tokenizer.add_tokens(OTHER_TOKENS, special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else 'PLACE' }}{% endfor %}"
        "{% endfor %}\n:"
    ).replace("PLACE", place)
    ids = {f"{'audio' if 'audio_config' in own else 'image'}_token_id": tokenizer.convert_tokens_to_ids(token)}
    ids |= {"vision_start_token_id": tokenizer.convert_tokens_to_ids("<|vision_start|>")}
    parts = {} if "audio_config" in own else {"vision_config": TOWER}
    config = AutoConfig.for_model(
        family, **parts | own | {"text_config": TEXT | own.get("text_config", {}) | text}, **ids
    )
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    torch.manual_seed(0)
    loader = transformers.AutoModelForImageTextToText if parts else transformers.AutoModelForSeq2SeqLM
    model = models.randomize(loader.from_config(config, attn_implementation="eager").eval())
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    processor = processor_class(config)(getattr(transformers, inputs)(**inputs_options), tokenizer, **options)
    processor.chat_template = tokenizer.chat_template
    processor.save_pretrained(folder)
    if family.startswith("qwen") and parts:  # vLLM reads the settings for video from this file.
        processor.image_processor.save_pretrained(folder)
    return model, processor


def items_for(family):
    if family == "qwen2_audio":
        tones = ((0.05, 16_000), (0.5, 9000), (2.5, 16_000))
        return [np.sin(np.arange(length, dtype=np.float32) * step) / 2 for step, length in tones]
    return [media.picture(0, (140, 112)), media.picture(1, (84, 170)), media.picture(2, (140, 112))]


def chat_about(items, **fields):
    body = {"messages": [{"role": "user", "content": list(map(media.part, items))}], "max_tokens": 10}
    return body | {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_tokens_as_token_ids": True} | fields


def tokens_of(reply):
    return [int(each["token"].removeprefix("token_id:")) for each in reply["choices"][0]["logprobs"]["content"]]


def ask(generating, items, **fields):
    """Returns the reply's tokens, and the number of the prompt's that were cached."""
    reply = generating(chat_about(items, **fields))
    return tokens_of(reply), reply["usage"]["prompt_tokens_details"]["cached_tokens"]
