"""Plans a model's first module: its tokenizer, and the network that computes its hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from rollserve import limits
from rollserve.config.model import ModelSettings
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.encoder import Output
from rollserve.engine.weights.files import Weights
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.onnx import open_session
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.handlers.huggingface.encoders import native, networks
from rollserve.handlers.huggingface.encoders.layers import SCORES, TOKEN_STATES
from rollserve.handlers.huggingface.encoders.modules import Module, NeedsLibraryError, read_weights, weights_file
from rollserve.handlers.huggingface.encoders.networks import Network
from rollserve.handlers.huggingface.encoders.tokens import Tokenizer

_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OUTPUTS = {"feature-extraction": TOKEN_STATES, "sequence-classification": SCORES}
_PLAIN_TEXT = [{"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")]
# These choose only how transformers loads a model, which the settings decide here.
_LOADING_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "use_safetensors"}
_T5_TYPES = ("t5", "mt5", "umt5")
# sentence-transformers pools the decoder's states of these, and the encoder's of other encoder-decoders.
_BART_TYPES = ("bart", "mbart", "plbart", "mvp", "led", "bigbird_pegasus", "fsmt")
_POSITIONS_FOLLOW_PAD_ID = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
_NO_LIMIT = 1 << 24  # A tokenizer without a limit gives a huge number.
_JVM_LIMIT = 512


@dataclass(frozen=True)
class Source:
    tokenizer: Tokenizer
    load: Callable[[], Network]
    weights: Weights
    are_shapes_checked: bool = False
    runner: str = "pipeline"
    reasons: tuple[str, ...] = ()


def plan_source(module: Module, output: str, states: Output, model: Checkpoint, context: LoadContext) -> Source:
    """`output` is what a Transformer module computes if its config does not say. `states` are those that get pooled."""
    if module.kind == "StaticEmbedding":
        native.passed_over("the model has a StaticEmbedding", model, context)
        return _plan_static(module.folder, model, context.model.settings)
    if module.folder != model.folder:
        if not module.folder.is_dir():
            raise StartupError(f"{model.name} lacks {module.folder.name}, the folder of a Transformer module. Copy it.")
        model = open_checkpoint(replace(context, model=context.model.with_settings(model_id=str(module.folder))))
    return _plan_transformer(model, output, states, context)


def plan_onnx(file: str, output: str, model: Checkpoint, context: LoadContext) -> Source:
    config, stated = read_json(model.folder / "config.json", dict), _module_config(model.folder)
    tokenizer = _plan_tokenizer(model, config, stated, context.model.settings)
    pad_id = networks.safe_pad_id(config, tokenizer.library, output)

    def load() -> Network:
        path = model.source.fetch_weights(f"{file}*") / file  # Large weights are in files beside the graph.
        return networks.OnnxNetwork(open_session(path, context.placement), path, pad_id, output)

    sizes = model.source.sizes(model.folder)
    weights = Weights.from_size([file], sum(sizes[name] for name in sizes if name.startswith(file)), {})
    return Source(tokenizer, load, weights, runner="ONNX Runtime")


def _plan_static(folder: Path, model: Checkpoint, settings: ModelSettings) -> Source:
    library = _bare_tokenizer(folder)
    own = library.backend_tokenizer.truncation or {}
    most = settings.max_length or own.get("max_length") or _NO_LIMIT
    if settings.lower_case:
        _lower_case(library)
    on_hub = model.source.hub_sizes.get("model.safetensors") if folder == model.folder else None

    def load() -> Network:
        model.source.fetch_weights()
        return networks.StaticNetwork(read_weights(folder))

    size = (on_hub or 0) if model.source.hub_sizes and folder == model.folder else weights_file(folder).stat().st_size
    tokenizer = Tokenizer(library, most, own.get("direction", "right"), special_tokens=False)
    return Source(tokenizer, load, Weights.from_size([], size, {}))


def _plan_transformer(model: Checkpoint, output: str, states: Output, context: LoadContext) -> Source:
    stated = _module_config(model.folder)
    _check_plain(stated)
    output = _OUTPUTS[stated["transformer_task"]] if "transformer_task" in stated else output
    model.check_quantization()
    model.check_tokenizer()
    try:
        if _arguments(stated, "config_args", "config_kwargs"):
            raise UnsupportedModelError("its Transformer module changes the config")
        source = native.plan_native(model, Output.TEXT_SCORES if output == SCORES else states, context)
    except UnsupportedModelError as reason:
        why = native.passed_over(str(reason), model, context)
        return replace(_plan_torch(model, output, stated, context), reasons=(why,))
    tokenizer = _plan_tokenizer(model, model.light_config.to_dict(), stated, context.model.settings)

    def load() -> Network:
        return source.load(
            lambda encoder: networks.NativeNetwork(encoder, tokenizer.library, output),
            lambda: _plan_torch(model, output, stated, context).load(),
        )

    return Source(tokenizer, load, model.weights, source.are_shapes_checked, "native")


def _plan_torch(model: Checkpoint, output: str, stated: dict[str, Any], context: LoadContext) -> Source:
    import torch

    from rollserve.engine.runners.pretrained import load_pretrained

    settings, config = context.model.settings, model.config
    config.update({"use_cache": False} | _arguments(stated, "config_args", "config_kwargs"))
    tokenizer = _plan_tokenizer(model, config.get_text_config().to_dict(), stated, settings)
    auto_class, takes_encoder = _auto_class(config, output)
    optional = () if output == SCORES else ("pooler.", "decoder.") if takes_encoder else ("pooler.",)

    def load() -> Network:
        torch.set_num_threads(context.placement.num_threads)
        loaded = load_pretrained(
            config,
            model.fetch_weights(),
            num_gpus=len(context.placement.gpus),
            dtype=settings.dtype,
            trust_remote_code=settings.trust_remote_code,
            auto_class=auto_class,
            optional=optional,
        )
        return networks.TorchNetwork(loaded.get_encoder() if takes_encoder else loaded, tokenizer.library, output)

    context.notes.begin("weights")
    return Source(tokenizer, load, model.weights, model.check_tensors(auto_class, optional))


def _auto_class(config: Any, output: str) -> tuple[Any, bool]:
    """Also says whether only the encoder of the loaded model is used."""
    import transformers

    if output == SCORES:
        return transformers.AutoModelForSequenceClassification, False
    if config.model_type in _T5_TYPES:
        return transformers.AutoModelForTextEncoding, False
    if (architecture := (config.architectures or [""])[0]).endswith(("Encoder", "EncoderModel", "CLIPModel")):
        raise NeedsLibraryError(f"a {architecture}")
    return transformers.AutoModel, config.is_encoder_decoder and config.model_type not in _BART_TYPES


def _module_config(folder: Path) -> dict[str, Any]:
    return next(filter(None, (read_json(folder / f"sentence_{name}_config.json", dict) for name in _CONFIG_NAMES)), {})


def _arguments(stated: dict[str, Any], old_name: str, new_name: str) -> dict[str, Any]:
    given = stated.get(old_name) or stated.get(new_name) or {}
    return {name: value for name, value in given.items() if name not in _LOADING_ARGUMENTS}


def _check_plain(stated: dict[str, Any]) -> None:
    names = ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
    unusual = {
        **{name: stated.get(name) for name in names},
        "model_kwargs": _arguments(stated, "model_args", "model_kwargs"),
        "modality_config": stated.get("modality_config", _PLAIN_TEXT[0]) not in _PLAIN_TEXT,
        "transformer_task": stated.get("transformer_task", "feature-extraction") not in _OUTPUTS,
    }
    if name := next(filter(unusual.get, unusual), None):
        raise NeedsLibraryError(f"a Transformer module with its own {name}")


def _plan_tokenizer(
    model: Checkpoint, config: dict[str, Any], stated: dict[str, Any], settings: ModelSettings
) -> Tokenizer:
    arguments = _arguments(stated, "tokenizer_args", "processor_kwargs")
    if settings.has_jvm_engine and not (model.folder / "tokenizer_config.json").exists():
        library = _bare_tokenizer(model.folder)  # transformers would guess the rest, such as whether it is cased.
        library.model_input_names = ["input_ids", "attention_mask", *["token_type_ids"] * ("type_vocab_size" in config)]
    else:
        library = (
            type(model.tokenizer).from_pretrained(model.folder, **arguments) if arguments else model.light_tokenizer
        )
    if stated.get("do_lower_case") if settings.lower_case is None else settings.lower_case:
        _lower_case(library)
    own = arguments.get("model_max_length") or stated.get("max_seq_length")
    if not all(isinstance(length, int | float) for length in (own or 0, library.model_max_length)):
        raise StartupError(
            f"model_max_length or max_seq_length in the files of {model.name} is not a number. Write it without quotes."
        )
    ceiling = min(settings.model_max_length or library.model_max_length, _num_positions(config))
    wanted = min(settings.max_length, max(ceiling, own or 0)) if settings.max_length else own or ceiling
    most = min(wanted, settings.model_max_length or _NO_LIMIT, settings.max_model_len or _NO_LIMIT)
    if most >= _NO_LIMIT and not settings.has_jvm_engine:
        return Tokenizer(library, limits.SHORT_SEQUENCE_TOKENS, library.truncation_side, can_truncate=False)
    return Tokenizer(library, most if most < _NO_LIMIT else _JVM_LIMIT, library.truncation_side)


def _num_positions(config: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    unused = config.get("pad_token_id", 1) + 1 if config.get("model_type") in _POSITIONS_FOLLOW_PAD_ID else 0
    return int(positions - unused) if positions > 0 else _NO_LIMIT


def _bare_tokenizer(folder: Path) -> Any:
    import transformers

    try:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    except Exception as error:
        raise StartupError(f"Cannot load {folder / 'tokenizer.json'}: {error} Copy it with the model.") from error


def _lower_case(library: Any) -> None:
    """Inside the tokenizer, which leaves the special tokens in a text as they are."""
    if not library.is_fast:
        raise NeedsLibraryError("do_lower_case and no tokenizer.json")
    backend = library.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
