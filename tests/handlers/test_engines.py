"""What DJL serves with its JVM engines, ONNX files, and the toolkit's choice of entrypoint."""

import io
import json
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image

from rollserve.bodies.ndlist import from_nd_list, to_nd_list
from rollserve.config.deployment import Flags, load_deployment
from rollserve.errors import StartupError
from rollserve.handlers.choice import check_engine, plan_backend
from tests.support import models
from tests.support.deploy import ECHO, write
from tests.support.loading import context_for
from tests.support.predictions import Answering

TEXTS = ["I love it", "My name is Wolfgang, and the weather in Berlin was truly awful."]
FACTORY = "translatorFactory=ai.djl.huggingface.translator.{}TranslatorFactory"
SUM = """sum (int64[B, T] input_ids, int32[B, T] attention_mask) => (float[B, 2] logits) {
    ids = Cast<to = 1>(input_ids)
    mask = Cast<to = 1>(attention_mask)
    kept = Mul(ids, mask)
    axes = Constant<value = int64[1] {1}>()
    total = ReduceSum(kept, axes)
    scales = Constant<value = float[2] {0.0001, -0.0001}>()
    logits = Mul(total, scales)
}"""


def save_graph(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), path)
    return path.parent


def tiny(folder, model_type, auto_class, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.download(models.MINILM))
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 12, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(model_type, **models.TINY | sizes | options)
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{auto_class}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vectors():
    return Answering(models.download(models.MINILM))({"inputs": TEXTS})


@pytest.mark.parametrize(
    ("environ", "engine"),
    [
        ({"HF_MODEL_ID": "djl://ai.djl.huggingface.rust/org/m"}, "Rust"),
        ({"OPTION_MODEL_ID": "djl://ai.djl.huggingface.onnxruntime/org/m"}, "OnnxRuntime"),
        ({"SERVING_LOAD_MODELS": "djl://ai.djl.huggingface.pytorch/org/m"}, "PyTorch"),
        ({"HF_MODEL_ID": "djl://ai.djl.huggingface.pytorch/org/m", "OPTION_ENGINE": "Python"}, "Python"),
        ({"SERVING_LOAD_MODELS": "a::Rust=org/m"}, "Rust"),
        ({"MODEL_ID": "org/m"}, "Python"),
    ],
)
def test_ways_to_name_an_engine(environ, engine):
    (model,) = load_deployment(Flags(), environ).models
    assert (model.settings.model_id, model.settings.engine) == ("org/m", engine)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"serving.properties": "engine=TensorFlow"}, "export any other engine's model to ONNX"),
        ({"serving.properties": "option.model_id=djl://ai.djl.pytorch/resnet"}, "of DJL's model zoo, only"),
        ({"serving.properties": "engine=PyTorch", "a.pt": "", "config.json": "{}"}, "a.pt, .* TorchScript"),
        ({"serving.properties": FACTORY.format("NoopServing"), "a.pt": ""}, "a.pt, .* TorchScript"),
        ({"saved_model.pb": ""}, "a TensorFlow model"),
        ({"serving.properties": FACTORY.format("YoloV5")}, "rewrite any other as a model.py"),
        ({"a.onnx": "", "b.onnx": ""}, "option.modelName to one of the model's ONNX files: a, b"),
        ({"model.onnx": "junk"}, "ONNX Runtime cannot load"),
        ({"model.onnx": "", "serving.properties": "task=image-classification"}, "synset.txt, which names"),
        ({"model.onnx": "", "serving.properties": "task=fill-mask"}, "an ONNX model for fill-mask"),
        ({"inner/adapter_config.json": '{"peft_type": "LORA"}'}, "There is no adapter_model.safetensors"),
        ({"inner/model.gguf": ""}, "model.gguf is not a valid GGUF file"),
    ],
)
def test_what_cannot_be_served_has_a_remedy(tmp_path, files, message):
    with pytest.raises(StartupError, match=message):
        Answering(write(tmp_path, files))


def test_a_jvm_engine_does_not_run_python_code(tmp_path):
    with pytest.raises(StartupError, match="Set engine=Python"):
        check_engine(context_for(write(tmp_path, ECHO), OPTION_ENGINE="PyTorch").model)


def test_embedding_shapes(vectors):
    served = Answering(models.download(models.MINILM), OPTION_ENGINE="Rust")
    np.testing.assert_allclose([served({"inputs": TEXTS}), served(TEXTS)], [vectors] * 2, atol=1e-5)
    text = TEXTS[0].encode()
    lone = [served({"inputs": TEXTS[0]}), served(text, "text/plain"), served(text, None)]
    lone.append(served(b"data=I+love+it", "application/x-www-form-urlencoded"))
    np.testing.assert_allclose(lone, [vectors[0]] * 4, atol=1e-5)
    refused = served.raw(b'{"text": "a"}', "application/json")
    assert (refused.status, json.loads(refused.body)["type"]) == (400, "TranslateException")


def test_a_converted_checkpoint_is_normalized_only_if_its_modules_say_so(tmp_path):
    weights = tiny(tmp_path / "weights", "bert", "")
    write(tmp_path, {"serving.properties": f"engine=Rust\noption.model_id={weights}"})
    (raw,) = Answering(weights, HF_TASK="text-embedding")({"inputs": "a", "normalize": False})
    assert Answering(tmp_path)({"inputs": "a"}) == raw
    assert Answering(weights, OPTION_ENGINE="Rust")({"inputs": "a"}) == pytest.approx(
        raw / np.linalg.norm(raw), abs=1e-6
    )


def test_ranking_shapes_and_token_types(tmp_path):
    tiny(tmp_path, "bert", "ForSequenceClassification", num_labels=1)
    python = Answering(tmp_path, ARGS_RERANKING="true")({"query": "q", "texts": TEXTS})
    (tmp_path / "tokenizer_config.json").unlink()  # as DJL's converter leaves it
    write(tmp_path, {"serving.properties": f"engine=Rust\nreranking=true\n{FACTORY.format('TextEmbedding')}"})
    served, pair = Answering(tmp_path), {"key": "q", "value": TEXTS[0]}
    assert served({"query": "q", "texts": TEXTS}) == python
    form = served(b"text=q&text_pair=I+love+it", "application/x-www-form-urlencoded")
    np.testing.assert_allclose([served(pair), served([pair])[0], form], [python[0]] * 3, atol=1e-5)
    assert Answering(tmp_path, ARGS_INCLUDETOKENTYPES="false")(pair) != pytest.approx(python[0], abs=1e-4)


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_classification_shapes(tmp_path, problem_type):
    tiny(tmp_path, "bert", "ForSequenceClassification", num_labels=7, problem_type=problem_type)
    expected = [
        [{"className": each["label"], "probability": pytest.approx(each["score"], abs=1e-5)} for each in labels]
        for labels in transformers.pipeline("text-classification", str(tmp_path))(TEXTS, top_k=5)
    ]
    served = Answering(tmp_path, OPTION_ENGINE="PyTorch")
    assert [served({"inputs": TEXTS}), served({"inputs": TEXTS[0]})] == [expected, expected[0]]


def test_shapes_of_the_other_text_tasks(tmp_path):
    def both(auto_class, *, task="", **environ):
        folder = tiny(tmp_path / auto_class, "bert", auto_class)
        return Answering(folder, HF_TASK=task), Answering(folder, HF_TASK=task, OPTION_ENGINE="PyTorch", **environ)

    python, jvm = both("ForMaskedLM", ARGS_TOPK="2")
    expected = [{"className": c["token_str"], "probability": c["score"]} for c in python(["a [MASK]"])[0][:2]]
    assert jvm(b"a [MASK]", "text/plain") == expected
    python, jvm = both("ForQuestionAnswering")
    (expected,) = python({"question": "Who?", "context": TEXTS[1]})
    assert jvm({"question": "Who?", "paragraph": TEXTS[1]}) == {"answer": expected["answer"]}
    python, jvm = both("ForTokenClassification", ARGS_AGGREGATION_STRATEGY="simple")
    (groups,) = python({"inputs": TEXTS[1], "parameters": {"aggregation_strategy": "simple"}})
    assert jvm({"inputs": TEXTS[1]}) == [
        {"entity": group.pop("entity_group"), "index": -1, **group} for group in groups
    ]
    python, jvm = both("ForSequenceClassification", task="zero-shot-classification")
    labels = {"candidate_labels": ["a", "b"], "multi_label": True}
    assert [jvm({"text": TEXTS[0], **labels})] == python({"inputs": TEXTS[0], "parameters": labels})
    with pytest.raises(StartupError, match=r"^ARGS_MAXLENGTH: .*not supported for fill-mask"):
        Answering(tmp_path / "ForMaskedLM", OPTION_ENGINE="PyTorch", ARGS_MAXLENGTH="9")


@pytest.mark.parametrize(
    ("task", "auto_class"),
    [
        ("text-embedding", ""),
        ("text-ranking", "ForSequenceClassification"),
        ("text-classification", "ForSequenceClassification"),
        ("zero-shot-classification", "ForSequenceClassification"),
        ("token-classification", "ForTokenClassification"),
        ("question-answering", "ForQuestionAnswering"),
        ("fill-mask", "ForMaskedLM"),
    ],
)
def test_the_consoles_example_works_in_every_container(tmp_path, task, auto_class):
    folder = tiny(tmp_path, "bert", auto_class, **({"num_labels": 1} if task == "text-ranking" else {}))
    for environ in ({}, {"OPTION_ENGINE": "PyTorch"}, {"OPTION_ENTRYPOINT": "sagemaker"}):
        assert Answering(folder, HF_TASK=task, **environ).answer_example()


def test_a_hub_repository_with_only_onnx_files(vectors):
    plan = plan_backend(context_for("Xenova/all-MiniLM-L6-v2"))
    assert (plan.runner, plan.task) == ("ONNX Runtime", "text-embedding")
    np.testing.assert_allclose(plan.load().predict(TEXTS, {}), vectors, atol=1e-5)


def test_an_onnx_classifier_with_nothing_but_its_tokenizer_and_labels(tmp_path):
    shutil.copy(models.download(models.MINILM) / "tokenizer.json", save_graph(tmp_path / "mine.onnx", SUM))
    config = {"architectures": ["NewForSequenceClassification"], "id2label": {0: "up", 1: "down"}, "pad_token_id": 0}
    write(
        tmp_path, {"config.json": json.dumps(config), "other.onnx": "", "serving.properties": "option.modelName=mine"}
    )
    served = Answering(tmp_path)
    totals = torch.tensor([sum(served.backend.pipeline.tokenizer.encode(text)) for text in TEXTS])
    best = [{"className": "up", "probability": pytest.approx(p)} for p in (totals * 0.0002).sigmoid().tolist()]
    assert [classes[0] for classes in served({"inputs": TEXTS})] == best
    (tmp_path / "config.json").unlink()
    assert len(Answering(tmp_path, ARGS_RERANKING="true")({"key": "a", "value": "b"})) == 2


def test_tensors_in_and_out(tmp_path):
    graph = (
        "g (float[N, 2] a, float[N, 2] b) => (float[N, 2] less, float[N, 2] more) {less = Sub(a, b) more = Add(a, b)}"
    )
    served = Answering(save_graph(tmp_path / "model.onnx", graph))
    a, b = np.float32([[[5, 7]], [[1, 2]]])
    assert np.array_equal(from_nd_list(served.raw(bytes(to_nd_list([a, b])), "tensor/ndlist").body), [a - b, a + b])
    np.savez(file := io.BytesIO(), b=b, a=a)
    assert np.array_equal(np.load(io.BytesIO(served.raw(file.getvalue(), "tensor/npz").body))["less"], a - b)
    body = safetensors.numpy.save({"b": b, "a": a})
    assert np.array_equal(safetensors.numpy.load(served.raw(body, "tensor/safetensors").body)["less"], a - b)
    as_json = json.loads(served.raw(bytes(to_nd_list([a, b])), Accept="application/json").body)
    assert as_json == {"predictions": [{"key": "less", "value": [[4, 5]]}, {"key": "more", "value": [[6, 9]]}]}
    assert "one array for each of the model's inputs: a, b" in served([[1, 2]])["message"]

    served = Answering(save_graph(tmp_path / "model.onnx", "g (float[N, 2] a) => (float[N, 2] b) {b = Neg(a)}"))
    assert served({"instances": [[1, 2.5]]}) == {"predictions": [[-1, -2.5]]}
    assert served.answer_example() == {"predictions": [[0, 0]]}
    stacking = Answering(tmp_path, ARGS_BATCHIFIER="stack")
    assert (stacking([1, 2]), stacking.answer_example()) == ({"predictions": [-1, -2]}, {"predictions": [0, 0]})
    for bad in ([[1, 2, 3]], [[1], [2, 3]], [["a", "b"]], {"x": 1}, b"junk"):
        assert served(bad)["code"] == 400


def test_image_classification(tmp_path):
    graph = "g (float[1, 3, 4, 4] image) => (float[1, 3, 1, 1] means) {means = GlobalAveragePool(image)}"
    keys = (
        "application=cv/image_classification resize=8 centerCrop=true width=4 height=4 normalize=true applySoftmax=true"
    )
    files = {"serving.properties": "\n".join([*keys.split(), "topK=2"]), "synset.txt": "red\ngreen\nblue\n"}
    served = Answering(write(save_graph(tmp_path / "net.onnx", graph), files))
    picture = Image.new("RGB", (32, 32), (255, 0, 0))
    picture.paste((0, 51, 255), (4, 4, 28, 28))
    picture.save(file := io.BytesIO(), "PNG")
    expected = torch.tensor([-0.485 / 0.229, (0.2 - 0.456) / 0.224, (1 - 0.406) / 0.225]).softmax(0).tolist()
    assert served(file.getvalue(), "image/jpg") == [
        {"className": name, "probability": pytest.approx(expected[index], abs=1e-5)}
        for name, index in (("blue", 2), ("green", 1))
    ]
    assert served(b"junk", "image/png")["code"] == 400


def test_the_toolkit_answers_with_what_the_pipeline_returns(tmp_path):
    served = Answering(tiny(tmp_path, "bert", "ForQuestionAnswering"), SERVING_COMPAT="hf-toolkit")
    body = {"inputs": {"question": "Who?", "context": TEXTS[1]}}
    assert [served(body)] == Answering(tmp_path)(body)
    refused = served.raw(b'{"inputs": 5}', "application/json")
    assert (refused.status, json.loads(refused.body).keys()) == (400, {"code", "type", "message"})
    assert isinstance(Answering(tmp_path, SERVING_COMPAT="hf-toolkit", OPTION_ENTRYPOINT="huggingface")(body), list)


def test_the_toolkits_text_generation_keeps_the_rolling_batch_where_it_can(tmp_path):
    def is_rolling(**environ):
        return plan_backend(context_for(tmp_path, SERVING_COMPAT="hf-toolkit", **environ)).runner != "pipeline"

    tiny(tmp_path, "llama", "ForCausalLM")
    assert (is_rolling(), is_rolling(OPTION_ROLLING_BATCH="disable")) == (True, False)
    write(tmp_path, {"generation_config.json": '{"num_beams": 2}'})
    assert not is_rolling()


def test_records_on_several_lines_labelled_as_json(vectors):
    body = "\n".join(json.dumps({"inputs": text}) for text in [*TEXTS, TEXTS[0]]).encode()
    lines = Answering(models.download(models.MINILM)).raw(body, "application/json").body.splitlines()
    np.testing.assert_allclose([json.loads(line)[0] for line in lines], [*vectors, vectors[0]], atol=1e-5)
