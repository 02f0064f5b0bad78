"""Plans an embedder, a ranker or a JVM engine's classifier, from the checkpoint's modules and the settings."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollserve.config.model import ModelSettings
from rollserve.engine import vectors
from rollserve.engine.runners.native.encoder import NativeEncoder, Output
from rollserve.engine.weights.files import Weights
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import LoadContext, PipelineBackend
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.tasks import EMBEDDING, RERANKING
from rollserve.handlers.huggingface.encoders import layers, modules, native, sources
from rollserve.handlers.huggingface.encoders.chains import Chain, Chains, Computer
from rollserve.handlers.huggingface.encoders.layers import SCORES, TOKEN_STATES, VECTORS
from rollserve.handlers.huggingface.encoders.library import LibraryComputer, check_library
from rollserve.handlers.huggingface.encoders.models import Classifier, Embedder, Encoder, Reranker, TextModel
from rollserve.handlers.huggingface.encoders.modules import Description, Module, NeedsLibraryError, Route
from rollserve.handlers.huggingface.encoders.tokens import Reading
from rollserve.handlers.steps import run

logger = logging.getLogger(__name__)

_PAIR_ROLES = re.compile(r"""["']query["'].*["']document["']""", re.DOTALL)
_TRIAL = ("A text.", "A longer text, which has more tokens.")


@dataclass(frozen=True)
class ComputerPlan:
    runner: str
    load: Callable[[], Computer]
    weights: Weights
    are_shapes_checked: bool = False
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class EncoderPlan:
    task: str
    computer: ComputerPlan
    assemble: Callable[[Computer], Encoder]
    context: LoadContext

    def load(self) -> PipelineBackend:
        self.context.report(f"loading weights for {self.task}")
        return backend_of(self.task, self.assemble(self.computer.load()), self.computer.runner, self.context)


def backend_of(task: str, model: TextModel, runner: str, context: LoadContext) -> PipelineBackend:
    settings = context.model.settings
    if isinstance(model.model, NativeEncoder):
        model.step_tokens = model.model.step_tokens
        logger.info("%s, in steps of about %d tokens", task, model.step_tokens)
    else:
        logger.info("%s on %s, in dynamic batches of up to %d", task, runner, settings.batch_size)
    time_limit = partial(model.time_limit, settings.predict_timeout_s, context.report)
    return PipelineBackend(task, model, model.each, time_limit, model.facts(), model.step_tokens)


def plan_encoder(task: str, model: Checkpoint, onnx_file: str | None, context: LoadContext) -> EncoderPlan:
    settings, description = context.model.settings, modules.read_description(model.folder)
    settings.refuse_unsupported_arguments()
    if description.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(
            f"{model.name} is a {description.model_type}, and only dense embeddings and scores are built in. "
            "Call sentence-transformers from a model.py."
        )
    is_described = description.model_type == ("SentenceTransformer" if task == EMBEDDING else "CrossEncoder")
    listed, description = (modules.read_modules(model.folder), description) if is_described else ([], Description())
    if "engine" in settings.given and settings.has_jvm_engine:  # These engines know no default prompt or size.
        description = Description(prompts=description.prompts)
    try:
        computer = _plan_chains(task, model, listed, onnx_file, context)
    except NeedsLibraryError as part:
        if onnx_file or task not in (EMBEDDING, RERANKING):
            raise StartupError(
                f"{model.name} has {part}, which only sentence-transformers computes. Serve its original checkpoint, "
                "with engine=Python."
            ) from None
        computer = _plan_library(task, model, str(part), context)
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in (description.prompts or {}).items()}
    prompt = _default_prompt(prompts, description, settings)
    reading = Reading(prompt=prompt, truncation=settings.truncation, special_tokens=settings.special_tokens)
    if task == EMBEDDING:
        # DJL converts a checkpoint in option.model_id for its JVM engines, and then normalizes as its modules say.
        is_converted = settings.has_jvm_engine and settings.model_id and not onnx_file
        is_given = "normalize" in settings.given or not is_converted
        normalize = settings.normalize if is_given else any(module.kind == "Normalize" for module in listed)
        kind: Callable[..., Encoder] = partial(Embedder, normalize=normalize, dimensions=description.truncate_dim)
    elif task == RERANKING:
        kind = partial(Reranker, activation=_activation(model, description, settings), sigmoid=settings.sigmoid)
    else:
        config = model.raw_config
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        kind = partial(Classifier, labels=config.get("id2label") or {}, is_multi_label=is_multi_label)
    return EncoderPlan(task, computer, partial(kind, default=reading, prompts=prompts), context)


def _plan_chains(
    task: str, model: Checkpoint, listed: list[Module], onnx_file: str | None, context: LoadContext
) -> ComputerPlan:
    settings, first = context.model.settings, Module("Transformer", model.folder)
    if listed:
        routes = modules.read_routes(model.folder, listed)
    elif task == EMBEDDING:
        routes = {None: Route(first, (layers.Pooling(["mean"], is_default=True),))}
    else:
        if task == RERANKING and not onnx_file:
            _check_plain_ranker(model)
        routes = {None: Route(first)}
    result, output = (VECTORS, TOKEN_STATES) if task == EMBEDDING else (SCORES, SCORES)
    if task == EMBEDDING:
        folders = [model.folder, Path(context.model.folder or model.folder)]
        routes = {name: modules.with_settings(route, settings, folders) for name, route in routes.items()}
    firsts = dict.fromkeys(route.first for route in routes.values())
    if onnx_file:
        if len(firsts) > 1:
            raise NeedsLibraryError("a Router over several networks")
        native.refuse_quantizing("the model is an ONNX file", context)
        planned = dict.fromkeys(firsts, sources.plan_onnx(onnx_file, output, model, context))
    else:
        states = _pooled_states(list(routes.values()))
        planned = {module: sources.plan_source(module, output, states, model, context) for module in firsts}

    def load() -> Computer:
        networks, chains = {module: source.load() for module, source in planned.items()}, {}
        for name, route in routes.items():
            # The embedder normalizes at the end, if the request asks for that.
            kept = route.layers[:-1] if route.layers[-1:] == (layers.Normalize(),) else route.layers
            parts = planned[route.first].tokenizer, networks[route.first]
            chains[name] = Chain(*parts, kept, result, settings.token_types)
            _try_out(chains[name], task, model.name)
        return Chains(chains)

    counts = sum((Counter(source.weights.counts) for source in planned.values()), Counter[str]())
    are_checked = all(source.are_shapes_checked for source in planned.values())
    weights = next(iter(planned.values())).weights if len(planned) == 1 else Weights([], None, counts)
    runners = {source.runner for source in planned.values()}
    reasons = tuple(reason for source in planned.values() for reason in source.reasons)
    return ComputerPlan(runners.pop() if len(runners) == 1 else "pipeline", load, weights, are_checked, reasons)


def _pooled_states(routes: list[Route]) -> Output:
    """If every route takes only the same one of a text's states, the others need not be finished."""
    poolings = [layer for route in routes for layer in route.layers if isinstance(layer, layers.Pooling)]
    for mode, output in (("cls", Output.FIRST_STATE), ("lasttoken", Output.LAST_STATE)):
        if all(pooling == layers.Pooling([mode]) for pooling in poolings):
            return output
    return Output.STATES


def _plan_library(task: str, model: Checkpoint, part: str, context: LoadContext) -> ComputerPlan:
    native.passed_over(f"the model has {part}", model, context)
    check_library(model.name, part, context)
    sizes = model.source.sizes(model.folder)
    size = sum(sizes[name] for name in sizes if name.endswith(".safetensors"))
    return ComputerPlan(
        "sentence-transformers",
        lambda: LibraryComputer(model.source.fetch_weights(), context, ranks=task == RERANKING),
        Weights.from_size([], size, read_json(model.folder / "config.json", dict)),
        reasons=(f"the model has {part}",),
    )


def _check_plain_ranker(model: Checkpoint) -> None:
    if (model.raw_config.get("architectures") or [""])[0].endswith("ForCausalLM"):
        raise NeedsLibraryError("a language model's head in place of a classifier's")
    has_own_tokenizer = (model.folder / "tokenizer_config.json").is_file()
    if has_own_tokenizer and _PAIR_ROLES.search(str(model.light_tokenizer.chat_template)):
        raise NeedsLibraryError("a chat template for a query and a document")


def _try_out(chain: Chain, task: str, name: str) -> None:
    """Parts that do not fit each other show only when they run."""
    rows: list[tuple[str, ...]] = [(text, text) if task == RERANKING else (text,) for text in _TRIAL]
    try:
        run(chain.compute(rows, Reading()))
    except InvalidRequestError as error:
        raise StartupError(f"{name} cannot read a short text: {error} Check maxLength.") from error
    except Exception as error:
        cause = f"nothing gives its {error.args[0]}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise StartupError(
            f"{name} cannot do {task}: {cause}. Check option.task, pooling and dense against the model's files. "
            "An ONNX graph must take any number of texts and of tokens."
        ) from error


def _default_prompt(prompts: dict[str, str], description: Description, settings: ModelSettings) -> str:
    if settings.default_prompt and settings.default_prompt_name:
        raise settings.refusal("default_prompt", "default_prompt_name is set too. Remove one of the two.")
    name = settings.default_prompt_name or description.default_prompt_name
    if name and name not in prompts:
        raise settings.refusal("default_prompt_name", f"the default prompt must be one of {', '.join(prompts)}.")
    return settings.default_prompt or (prompts[name] if name else "")


def _activation(model: Checkpoint, description: Description, settings: ModelSettings) -> vectors.Function:
    """The one that the model saved. Where it saved none, or Identity, the clients of DJL and TEI expect a sigmoid."""
    config = read_json(model.folder / "config.json", dict)
    name = (
        description.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not name or name.endswith(".Identity") or settings.has_jvm_engine or not settings.sigmoid:
        return vectors.sigmoid
    try:
        return modules.read_activation(name)
    except NeedsLibraryError as part:
        raise StartupError(f"{model.name} has {part}, which is not one of torch's. Set sigmoid=false.") from None
