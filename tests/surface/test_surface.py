"""Release 0.1.0's public surface, which docs/architecture.md defines. Anything may be added, and nothing may go.

The text files beside this one hold what that release did, one item a line, under the [headings] that it is true of.
A failure here means that a program written for that release would break, so change the code and leave the line.
"""

import contextlib
import importlib
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from inspect import Parameter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.effective import effective_settings
from tests.support.deploy import ECHO, handle, write

ROOT = Path(__file__).parents[2]


def released(name):
    """Each (heading, item) of a file. Headings on consecutive lines share the items below them."""
    pairs, headings, is_heading = [], [], False
    for line in Path(__file__).with_name(f"{name}.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            was_heading, is_heading = is_heading, bool(re.fullmatch(r"\[[^\]].*\]", line))
            if is_heading:
                headings = [*(headings if was_heading else ()), line[1:-1]]
            else:
                pairs += [(heading, line) for heading in headings]
    assert pairs
    return pairs


def report(losses):
    if losses:
        pytest.fail("\n  ".join(["Release 0.1.0 had these, and they have gone or changed:", *losses]), pytrace=False)


def assert_kept(name, observed):
    """`observed` has the items that are true now, by heading."""
    now = {(heading, item) for heading, items in observed.items() for item in items}
    report([f"[{heading}] {item}" for heading, item in released(name) if (heading, item) not in now])


def assert_holds(name, check):
    """`check` takes a heading and an item, and raises if the item is no longer true."""
    losses = []
    for heading, item in released(name):
        try:
            check(heading, item)
        except Exception as error:
            losses.append(f"[{heading}] {item}  ({type(error).__name__}: {error}".splitlines()[0] + ")")
    report(losses)


# Clients branch on the values of these fields, so their values are recorded too.
TAGS = {"object", "type", "error_type", "code", "role", "finish_reason", "level", "ok", "complete", "router"}
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def shape(value, path="$"):
    """The path and type of everything in a JSON value. A null promises only that its key is there."""
    yield path
    if value is not None:
        yield f"{path}: {TYPES[type(value)]}"
    if isinstance(value, dict):
        is_by_token = path.endswith("logprobs.top_logprobs[]")
        for key, item in value.items():
            yield from shape(item, f"{path}.{'TOKEN' if is_by_token else key}")
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif value is not None and path.rpartition(".")[2] in TAGS:
        yield f"{path} = {json.dumps(value)}"


# The command line


def flags_in_help(command, monkeypatch, capsys):
    module, *arguments = command.removeprefix("python -m ").split()
    monkeypatch.setattr(sys, "argv", [module, *arguments, "--help"])
    monkeypatch.setenv("NO_COLOR", "1")
    with contextlib.suppress(SystemExit):
        if module == "djl_python.test_model":  # pytest takes it for a module of tests, which runpy cannot then load
            importlib.import_module(module).main()
        else:
            runpy.run_module(module, run_name="__main__")
    for line in re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE):
        words = line.replace(",", " ").split()
        flags = [word for word in words if word.startswith("-")]
        for flag in flags:
            yield flag if words == flags else f"{flag} VALUE"
            if "..." in line:
                yield f"{flag} VALUE VALUE"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_flags(monkeypatch, capsys):
    commands = ["rollserve", "rollserve serve", "rollserve check"]
    commands += ["python -m rollserve.cluster", "python -m djl_python.test_model"]
    assert_kept("flags", {command: list(flags_in_help(command, monkeypatch, capsys)) for command in commands})


def run(command, folder):
    """Runs a command line in which variables may come first, and a console script is what pyproject.toml says."""
    words = command.split()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPYCACHEPREFIX") if name in os.environ}
    while "=" in words[0]:
        env.update([words.pop(0).split("=")])
    program, *arguments = words
    if program != "python":
        scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
        if program not in scripts:
            return
        module, function = scripts[program].split(":")
        arguments = ["-c", f"import sys, {module}; sys.exit({module}.{function}())", *arguments]
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=120
    )
    print(command, result.stderr, sep="\n")
    yield f"exits with {result.returncode}"
    if "--json" in arguments and result.stdout:
        document = json.loads(result.stdout)
        yield from shape(document)
        given = [each for each in document["server"]["settings"] if each["source"] != "default"]
        yield from (f"sets {each['key']}={each['value']}" for each in given)


def test_commands(tmp_path):
    write(tmp_path / "good", ECHO)
    write(tmp_path, {"request.json": "{}", "config.properties": "access_log=true"})
    commands = dict(released("commands"))
    assert_kept("commands", {command: list(run(command, tmp_path)) for command in commands})


# Settings


def configure(folder, where, text=""):
    """The server's and a model's settings, given these `name=value` pairs in a file or as variables."""
    model = folder / "model"
    model.mkdir(exist_ok=True)
    for path in (model / "serving.properties", folder / "config.properties"):
        path.write_text(text.replace(" ", "\n") if path.name == where else "")
    environ = dict(pair.split("=", 1) for pair in text.split()) if where == "variables" else {}
    flags = Flags(model=str(model), config_file=str(folder / "config.properties"))
    deployment = load_deployment(flags, environ)
    return deployment.server, deployment.models[0].settings


def effect(settings):
    """The value of each key that has been set."""
    return {
        key.name: getattr(scope, field)
        for scope in settings
        for field, key in scope.keys().items()
        if field in scope.given
    }


def defaults(folder):
    return {
        heading: [each.key if each.value is None else f"{each.key}={each.value}" for each in effective_settings(scope)]
        for heading, scope in zip(("server", "model"), configure(folder, "variables"), strict=True)
    }


def test_defaults(tmp_path):
    assert_kept("defaults", defaults(tmp_path))


def test_keys_aliases_choices_and_variables(tmp_path):
    def check(heading, item):
        where, _, target = heading.partition(" -> ")
        given, _, meaning = item.partition(" -> ")
        now = effect(configure(tmp_path, where, given))
        assert now, "it sets nothing"
        if meaning:
            expected = effect(configure(tmp_path, target or where, meaning))
            assert now == expected, f"it gives {now}, not {expected}"

    assert_holds("settings", check)


def test_inert_keys_are_still_known(tmp_path):
    def remarks(where, key):
        scopes = configure(tmp_path, where, f"{key}=true")
        return "".join(note.partition(f"{key}=true")[2] for scope in scopes for note in scope.unused_notes)

    def check(where, key):
        assert remarks(where, "zzzz") not in remarks(where, key), "it is taken for an unknown key"

    assert_holds("inert", check)


def test_entrypoints_are_still_built_in(tmp_path):
    """A custom handler may give option.dtype any meaning, so only a built-in entrypoint refuses a bad one."""

    def is_built_in(name):
        configure(tmp_path, "serving.properties", f"option.entryPoint={name}")
        try:
            configure(tmp_path, "serving.properties", f"option.entryPoint={name} option.dtype=nonsense")
        except Exception as error:
            return "option.dtype" in str(error)
        return False

    def check(_, name):
        assert is_built_in(name), "it is taken for a custom handler"

    assert not is_built_in("my_module")
    assert_holds("entrypoints", check)


def test_variables_that_find_models_and_files(tmp_path):
    def model(**environ):
        return load_deployment(Flags(), environ).models[0].settings

    assert model(HF_MODEL_ID="org/name").model_id == "org/name"
    assert model(OPTION_MODEL_ID="org/name").model_id == "org/name"
    assert model(HF_MODEL_ID="org/name", HF_REVISION="v2").revision == "v2"
    assert model(HF_MODEL_ID="org/name", HF_MODEL_REVISION="v2").revision == "v2"
    for home, file in (("a", "config.properties"), ("b", "conf/config.properties")):
        write(tmp_path / home, {file: "batch_size=7"})
        assert model(HF_MODEL_ID="org/name", MODEL_SERVER_HOME=str(tmp_path / home)).batch_size == 7


# Routes


def fields(schema, schemas, path="$", within=()):
    """The path, types, choices and default of everything that a JSON schema describes."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in within:
            yield from fields(schemas[name], schemas, path, (*within, name))
    elif "type" in schema:
        yield f"{path}: {schema['type']}"
    elif not schema.keys() & {"anyOf", "oneOf", "enum"}:
        yield f"{path}: anything"
    yield from (f"{path} may be {json.dumps(choice)}" for choice in schema.get("enum", ()))
    if schema.get("default") not in (None, [], {}):
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from fields(option, schemas, path, within)
    if schema.get("items"):
        yield from fields(schema["items"], schemas, f"{path}[]", within)
    for key, item in schema.get("properties", {}).items():
        yield from fields(item, schemas, f"{path}.{key}", within)
        if key not in schema.get("required", ()):
            yield f"{path}.{key} is optional"


def routes(server):
    api, found = server.get("/openapi.json").json, {}
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            items = found[f"{method.upper()} {path}"] = ["exists"]
            if body := operation.get("requestBody"):
                items += fields(body["content"]["application/json"]["schema"], api["components"]["schemas"])
    return found


def test_routes_and_request_fields(echo):
    assert_kept("requests", routes(echo))


def test_request_aliases(echo):
    """/openapi.json leaves these out. An unknown name is ignored, so one that is read must refuse a bad value."""

    def check(path, item):
        name, value = item.split("=")
        for given, is_good in ((json.loads(value), True), ({"bad": 1}, False)):
            body = CHAT | {name: given} if path.startswith("/v1") else {"inputs": "Hi", "parameters": {name: given}}
            status = echo.post(path, body).status
            assert (status == 200) == is_good, f"{given} gets {status}"

    assert_holds("request_aliases", check)


def say(text):
    return {"messages": [{"role": "user", "content": f"SAY:{text}:END"}]}


def text(inputs="one two three", **parameters):
    return {"inputs": inputs, "parameters": parameters}


FAILING = "ERROR after two tokens"
STREAM = {"stream": True}
USAGE = STREAM | {"stream_options": {"include_usage": True}}
PROMPT = {"prompt": "one two three"}
CHAT = say("one two three")
TOOL = say('{"name": "clock", "arguments": {}}') | {"tool_choice": "required"}
TOOL |= {"tools": [{"type": "function", "function": {"name": "clock"}}]}
DETAILS = {"details": True, "top_n_tokens": 1}
EVERYTHING = DETAILS | {"decoder_input_details": True, "best_of": 2, "do_sample": True}

# Each is a method, a path and a label, with the body and any headers.
GENERATION = {
    "GET /ping": (),
    "POST /ping": (),
    "GET /health": (),
    "GET /info": (),
    "GET /status": (),
    "GET /console": (),
    "GET /metrics": (),
    "GET /server/metrics": (),
    "GET /models": (),
    "GET /models/model": (),
    "GET /v1/models": (),
    "GET /v1/models/model": (),
    "OPTIONS /invocations": (),
    "POST /invocations": (text(),),
    "POST /invocations?model_name=model": (text(),),
    "POST /predictions/model": (text(),),
    "POST /models/model/invoke": (text(),),
    "POST /invocations, cut short": (text(details=True, max_new_tokens=1),),
    "POST /invocations, stopped": (text(details=True, stop=["two"]),),
    "POST /invocations, details": (text(**EVERYTHING),),
    "POST /invocations, streamed": (text(**DETAILS, decoder_input_details=True) | STREAM,),
    "POST /invocations, as events": (text(output_formatter="sse"),),
    "POST /invocations, dialogs": (text([CHAT["messages"]], details=True),),
    "POST /invocations, prompt": (PROMPT,),
    "POST /invocations, messages": (CHAT | {"logprobs": True},),
    "POST /invocations, messages streamed": (CHAT | STREAM,),
    "POST /invocations, plain text": ("one two", {"Content-Type": "text/plain"}),
    "POST /invocations, JSON Lines": ('{"inputs": "a"}\n{"inputs": "b"}', {"Content-Type": "application/jsonlines"}),
    "POST /invocations, CSV": ("inputs\na\nb", {"Content-Type": "text/csv"}),
    "POST /invocations, CSV both ways": ("inputs\na\nb", {"Content-Type": "text/csv", "Accept": "text/csv"}),
    "POST /invocations, bad parameter": (text(top_p=7),),
    "POST /invocations, failing": (text(FAILING),),
    "POST /invocations, failing in a stream": (text(FAILING) | STREAM,),
    "POST /invocations, bad content type": ("<a/>", {"Content-Type": "application/xml"}),
    "POST /invocations?model_name=absent": (text(),),
    "POST /invocations, absent model in a header": (text(), {"model_name": "absent"}),
    "POST /invocations?model_name=model&model_version=absent": (text(),),
    "POST /predictions/absent": (text(),),
    "GET /absent": (),
    "DELETE /ping": (),
    "POST /endpoints/any/invocations": (text(),),
    "POST /endpoints/any/invocations, bad parameter": (text(top_p=7),),
    "POST /endpoints/any/invocations?model_name=absent": (text(),),
    "POST /endpoints/any/invocations-response-stream": (text() | STREAM,),
    "POST /v1/completions": (PROMPT,),
    "POST /v1/completions, cut short": (PROMPT | {"max_tokens": 1},),
    "POST /v1/completions, logprobs": (PROMPT | {"logprobs": 1},),
    "POST /v1/completions, streamed": (PROMPT | USAGE | {"logprobs": 1},),
    "POST /v1/completions, bad parameter": (PROMPT | {"top_p": 7},),
    "POST /v1/completions, failing": ({"prompt": FAILING},),
    "POST /v1/completions, failing in a stream": ({"prompt": FAILING} | STREAM,),
    "POST /v1/completions?model_name=absent": (PROMPT,),
    "GET /v1/completions": (),
    "POST /v1/chat/completions": (CHAT,),
    "POST /v1/chat/completions, logprobs": (CHAT | {"logprobs": True, "top_logprobs": 1},),
    "POST /v1/chat/completions, streamed": (CHAT | USAGE | {"logprobs": True},),
    "POST /v1/chat/completions, tool call": (TOOL,),
    "POST /v1/chat/completions, tool call streamed": (TOOL | STREAM,),
    "POST /v1/chat/completions, bad parameter": (CHAT | {"top_p": 7},),
    "POST /v1/embeddings, wrong task": ({"input": "one"},),
    "POST /": (text(),),
    "POST /, streamed": (text() | STREAM,),
    "POST /generate": (text(),),
    "POST /generate, details": (text(**EVERYTHING),),
    "POST /generate, bad parameter": (text(top_p=7),),
    "POST /generate, failing": (text(FAILING),),
    "POST /generate?model_name=absent": (text(),),
    "POST /generate_stream": (text(details=True, do_sample=True),),
    "POST /generate_stream, failing in a stream": (text(FAILING),),
    "POST /tokenize": (text(),),
}
HEADERS = ("x-request-id", "x-amzn-invoked-production-variant", "x-amzn-sagemaker-content-type")


def ask(server, request, body=None, headers=None):
    method, path = request.partition(",")[0].split()
    reply = server.send(path, body, headers, method).finish()
    kind = reply.headers.get("Content-Type", "none").partition(";")[0]
    items = [f"status {reply.status}", f"content type {kind}"]
    items += [f"header {name}" for name in HEADERS if name in reply.headers]
    if error := reply.headers.get("x-amzn-errortype"):
        items.append(f"header x-amzn-errortype: {error}")
    if reply.body.endswith(b"data: [DONE]\n\n"):
        items.append("ends with [DONE]")
    if kind == "application/json":
        items += shape(reply.json)
    elif kind in ("application/jsonlines", "text/event-stream"):
        items += [item for event in reply.events for item in shape(event)]
    return items


def replies(server):
    return {request: ask(server, request, *arguments) for request, arguments in GENERATION.items()}


def test_replies(echo):
    assert_kept("replies", replies(echo))


HANDLER = handle("""
    mode = inputs.get_as_string()
    if mode == "raise":
        raise ValueError("no")
    if mode == "stream":
        return Output().add_stream_content(iter(["a"])).add_property("Content-Type", "application/jsonlines")
    return None if mode == "none" else Output().add(mode)
""")


def managed(server, folder):
    model = {"url": str(write(folder, HANDLER)), "model_name": "surface", "model_version": "v1"}
    requests = {
        "POST /models": (model,),
        "POST /models, again": (model,),
        "POST /models, no url": ({},),
        "POST /models, from a web page": (model, {"Sec-Fetch-Site": "cross-site"}),
        "GET /models?limit=100&next_page_token=0": (),
        "GET /models/surface": (),
        "GET /models/surface/v1": (),
        "GET /models/absent": (),
        "PUT /models/surface?min_worker=1": (),
        "PUT /models/surface/v1": ({"max_worker": 1},),
        "POST /predictions/surface/v1": ("text",),
        "POST /predictions/surface, returning None": ("none",),
        "POST /predictions/surface, raising": ("raise",),
        "POST /predictions/surface, streaming": ("stream",),
        "POST /models, not waiting": (model | {"model_version": "v2", "synchronous": False},),
        "GET /models?limit=1": (),
        "DELETE /models/surface/v1": (),
        "DELETE /models/surface": (),
    }
    try:
        return {request: ask(server, request, *arguments) for request, arguments in requests.items()}
    finally:
        server.send("/models/surface", method="DELETE").finish()


def test_replies_of_management_and_handlers(empty_server, tmp_path):
    assert_kept("management", managed(empty_server, tmp_path))


def metrics(server):
    server.text("one two three")
    return {
        f"GET {path}": [
            item
            for family in text_string_to_metric_families(server.get(path).body.decode())
            for sample in family.samples
            for item in (
                f"{family.type} {sample.name}",
                *(f"{family.type} {sample.name} by {x}" for x in sample.labels),
            )
        ]
        for path in ("/metrics", "/server/metrics")
    }


def test_metrics(echo):
    assert_kept("metrics", metrics(echo))


# djl_python


def check_signature(function, recorded):
    """Every call that fitted the recorded parameters must fit, and mean the same. `...` is any default."""
    old = inspect.signature(eval(f"lambda {recorded}: None")).parameters
    new = inspect.signature(function).parameters
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    for position, (name, was) in enumerate(old.items()):
        if was.kind in variadic:
            assert was.kind in [each.kind for each in new.values()], f"{was} has gone"
            if was.kind == Parameter.VAR_POSITIONAL:
                assert list(new.values())[position].kind == was.kind, f"{was} has moved"
            continue
        assert name in new, f"{name} has gone"
        assert new[name].kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD), f"{name} is of another kind"
        assert was.kind == Parameter.KEYWORD_ONLY or list(new).index(name) == position, f"{name} has moved"
        if was.default is not Parameter.empty:
            assert new[name].default is not Parameter.empty, f"{name} is required"
            assert was.default in (..., new[name].default), f"{name} has another default"
    for name, now in new.items():
        assert name in old or now.kind in variadic or now.default is not Parameter.empty, f"{name} is new and required"


def owner(heading):
    """A heading is a module, or a module and an expression in it."""
    name, _, expression = heading.partition(": ")
    module = importlib.import_module(name)
    return eval(expression, dict(vars(module))) if expression else module


def test_djl_python():
    def check(heading, item):
        name, parameters, value = re.fullmatch(r"(\w+)(?:\((.*)\)| = (.*))?", item).groups()
        member = getattr(owner(heading), name)
        if parameters is not None:
            check_signature(member, parameters)
        if value is not None:
            assert repr(member) == value, f"it is {member!r}"

    assert_holds("djl_python", check)
