"""model.py files in real workers."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

from djl_python.np_util import from_nd_list, to_nd_list
from rollserve.sources import requirements
from tests.support.deploy import ECHO, djl, handle, write
from tests.support.hosted import Hosted, restoring
from tests.support.server import eventually

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def test_the_warm_up_call_and_later_calls(deploy):
    source = """
        first = None

        def handle(inputs):
            global first
            first = first or dict(inputs.get_properties(), empty=inputs.is_empty(), cwd=os.getcwd())
            items = dict(zip(inputs.content.get_keys(), (v.decode() for v in inputs.content.get_values())))
            return None if inputs.is_empty() else Output().add_as_json([first, inputs.get_properties(), items])
    """
    options = ["engine=MPI", "option.myKey=1", "option.dtype=float64", "option.tensor_parallel_degree=max"]
    model = deploy(djl(source, *options, "option.rolling_batch=auto"))
    reply = model.post(b"hi", {"X-Mine": "1", "batch_size": "9", "model_dir": "/etc"}, "?a=b")
    first, properties, items = reply.json
    usual = {"model_dir": str(model.folder), "handler": "handle", "device_id": "-1"}
    given = {"engine": "MPI", "myKey": "1", "dtype": "float64", "tensor_parallel_degree": "1", "rolling_batch": "auto"}
    assert first == usual | given | {"empty": True, "cwd": str(model.folder)}
    assert properties.items() >= (usual | {"X-Mine": "1", "requestId": reply.headers["x-request-id"]}).items()
    assert not properties.keys() & {"myKey", "batch_size"}
    assert items == {"data": "hi", "a": "b"}
    assert "Content-Type" not in reply.headers
    assert "myKey" not in model.server.log


@pytest.mark.parametrize(
    ("statement", "status", "text"),
    [
        ("return None", 204, ""),
        ("return Output(201, 'Made').add('a', 'other').add('b', 'data')", 201, "b"),
        ("return Output().error('no', 400)", 400, '"error":"no"'),
        ("return {'a': 1}", 424, "returned a dict"),
        ("return {}['text']", 424, "KeyError: 'text'"),
        ("raise type('OutOfMemoryError', (Exception,), {})('CUDA')", 507, "CUDA"),
        ("return Output(99)", 500, "status 99"),
    ],
)
def test_what_handle_does(deploy, statement, status, text):
    model = deploy(handle(statement))
    for reply in (model.post(), model.post()):
        assert (reply.status, text in reply.body.decode(), b"Traceback" in reply.body) == (status, True, False)
    assert model.log.count("loaded in") == 1


def test_a_handler_that_exits_or_hangs_is_replaced_and_not_run_again(deploy):
    body = """
        open("calls", "a").write(inputs.get_as_string())
        {"x": lambda: os._exit(3), "h": lambda: time.sleep(600)}.get(inputs.get_as_string(), int)()
        return Output().add("fine")
    """
    model = deploy(handle(body, "option.predict_timeout=1"))
    assert [reply.status for reply in model.together(["x", "a", "h", "b"])] == [503, 200, 503, 200]
    assert (model.folder / "calls").read_text() == "xahb"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.py": "import no_such_package"}, "ModuleNotFoundError: No module named 'no_such_package'"),
        (djl("def handle(inputs): raise ValueError('bad weights')"), "ValueError: bad weights"),
        (djl("def handle(inputs): return Output().error('not today')"), "warm-up call with 424.*not today"),
        (djl("def handle(data, context): pass"), "must be a function of one argument"),
        (djl("def handel(inputs): pass", "option.entryPoint=model.py"), r"has no function handle\(inputs\)"),
        (djl("", "option.entryPoint=hugingface"), "there is no such module. Expected"),
        (
            {"serving.properties": "option.entryPoint=djl_python.sklearn_handler"},
            r"no skops file \(\*.skops\). Add one, or load the model in an @init_handler",
        ),
        (djl("", "option.enable_lora=maybe"), "option.enable_lora=maybe: expected true or false"),
    ],
)
def test_a_handler_that_cannot_load(deploy, files, message):
    assert re.search(message, deploy(files, fails=True))


def test_siblings_named_like_our_own_folders(deploy):
    siblings = {f"{name}.py": f"NAME = '{name}'" for name in ("utils", "worker", "handlers", "frontend", "parts/deep")}
    source = """
        import utils, worker, handlers, frontend
        from parts import deep

        def serve(inputs):
            names = [module.NAME for module in (utils, worker, handlers, frontend, deep)]
            return Output().add(" ".join(names) + open("tail").read())

        def other(inputs):
            return Output().add(inputs.get_function_name())
    """
    files = djl(source, "option.entryPoint=app.main", "option.handler=serve")
    model = deploy({"app/main.py": files.pop("model.py"), "tail": "!", **files, **siblings})
    assert model.post().body == b"utils worker handlers frontend parts/deep!"
    assert model.post(headers={"handler": "other"}).body == b"other"
    assert not list(model.folder.rglob("__pycache__"))


def wheel(name, version, source):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", source)
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Dist: numpy\n"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return {f"requirements/{name}-{version}-py3-none-any.whl": file.getvalue()}


def test_bundled_requirements_are_installed_once_outside_the_folder(deploy):
    files = handle("import bundled, iniconfig\nreturn Output().add([bundled.__file__, iniconfig.MINE])", "minWorkers=2")
    files |= wheel("bundled", "1.0", "") | wheel("iniconfig", "99", "MINE = True")  # the server has another iniconfig
    model = deploy(files | {"requirements.txt": "bundled==1.0\niniconfig==99"})
    eventually(lambda: model.log.count("loaded in") == 2)
    location, is_overridden = model.post().json
    assert (is_overridden, "/cache/" in location) == (True, True)
    assert model.log.count(f"installing {model.folder}/requirements.txt") == 1
    assert len(list(model.folder.rglob("*"))) == len(files) + 2
    import iniconfig

    assert Path(iniconfig.__file__).exists()


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("-r base.txt", "base.txt"),
        ("--requirement=base.txt  # shared", "pins/all.in"),
        ('-c "pins/all.in"', "pins/all.in"),
        ("./own[extra]", "own/own/__init__.py"),
        ("-e ./own", "own/pyproject.toml"),
    ],
)
def test_packages_are_installed_again_when_a_file_that_pip_reads_changes(tmp_path, line, changed):
    files = {"base.txt": "-c pins/all.in\n-r requirements.txt", "pins/all.in": "a==1", "notes.txt": ""}
    write(tmp_path, files | {"own/pyproject.toml": "", "own/own/__init__.py": "", "requirements.txt": line})
    before = requirements._key(tmp_path / "requirements.txt")
    write(tmp_path, {"notes.txt": "changed"})
    assert requirements._key(tmp_path / "requirements.txt") == before
    write(tmp_path, {changed: "a==2"})
    assert requirements._key(tmp_path / "requirements.txt") != before


def test_a_pin_of_numpy_takes_effect(deploy):
    pinned = wheel("numpy", "99", "__version__ = '99'")
    files = handle("import numpy\nreturn Output().add(numpy.__version__)") | pinned
    assert deploy(files | {"requirements.txt": "numpy==99"}).post().body == b"99"


def test_a_missing_wheel_shows_the_installers_message(deploy):
    message = deploy(ECHO | {"requirements.txt": "absent-wheel==1.0"}, fails=True)
    assert "No matching distribution found for absent-wheel==1.0" in message


@pytest.mark.parametrize("ending", ["raise ValueError('at last')", "import sys; sys.exit('at last')"])
def test_output_and_tracebacks_reach_the_log(deploy, ending):
    body = f"""
        import logging
        print("x" * 1_000_000)
        os.write(1, b"raw \\xff\\x1b[2J\\n")
        logging.info("logged")
        {ending}
    """
    model = deploy(handle(body))
    assert model.post(headers={"X-Request-Id": "mine"}).json["code"] in (424, 503)
    eventually(lambda: "at last" in model.log)
    assert model.log.count("x") >= 1_000_000
    assert f"{model.name}[0]: raw \ufffd\\x1b[2J" in model.log
    assert f"INFO    {model.name}[0]: [mine] logged" in model.log
    assert ("Traceback" in model.log) == ("raise" in ending)


def test_custom_attributes_and_unsafe_headers(deploy):
    body = f"""
        output = Output(200, "Fine\\r\\nEvil: 1").add("ok")
        output.add_property("{ATTRIBUTES}", "b=" + inputs.get_property("a"))
        return output.add_property("X-Text", "a\\r\\nEvil: 1").add_property("Content-Length", 99).add_property("a b", 1)
    """
    reply = deploy(handle(body)).post(b"", {ATTRIBUTES: "z; a = 1=2"})
    assert (reply.body, reply.headers[ATTRIBUTES], reply.headers["Evil"]) == (b"ok", "b=1=2", None)
    assert reply.headers["X-Text"] == r"a\r\nEvil: 1"


def test_forms_and_tensors(deploy):
    body = """
        if inputs.contains_key("file"):
            return Output().add(inputs.get_as_bytes("file") + inputs.get_as_bytes("name"))
        return Output().add_as_numpy([array * 2 for array in inputs.get_data()])
    """
    model, binary = deploy(handle(body)), bytes(range(256)) + b"\r\n\n\r"
    parts = [b'name="file"; filename="a"\r\n\r\n' + binary, 'name="name"\r\n\r\né'.encode()]
    form = b"".join(b"--B\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--B--\r\n"
    assert model.post(form, {"Content-Type": "multipart/form-data; boundary=B"}).body == binary + "é".encode()
    assert model.post(b"file=%FF+&name=a", {"Content-Type": "application/x-www-form-urlencoded"}).body == b"\xff a"
    doubled = model.post(bytes(to_nd_list(np.arange(3))), {"Content-Type": "tensor/ndlist"})
    assert from_nd_list(doubled.body)[0].tolist() == [0, 2, 4]


def test_each_part_of_a_form_arrives_as_sent_or_the_form_is_refused(deploy):
    body = """
        output = Output()
        for index, request in enumerate(inputs.get_batches()):
            items = {key: request.get_as_string(key) for key in request.get_content().keys}
            output.add_as_json(items, batch_index=index if inputs.is_batch() else None)
        return output
    """
    model, mail = deploy(handle(body, "batch_size=2", "max_batch_delay=60000")), "Subject: a\r\n\r\nb\n"
    parts = ['name="größe"\r\n\r\n1', f'name="mail"\r\nContent-Type: message/rfc822\r\n\r\n{mail}']
    form = "".join(f"--B\r\nContent-Disposition: form-data; {part}\r\n" for part in parts).encode()
    calls = [model.send(data, {"Content-Type": "multipart/form-data; boundary=B"}) for data in (form + b"--B--", form)]
    whole, cut_short = (call.finish() for call in calls)
    assert whole.json == {"größe": "1", "mail": mail}
    assert (cut_short.status, "no closing boundary" in cut_short.json["error"]) == (424, True)


def test_a_comment_does_not_make_a_handler_a_rolling_one(deploy):
    files = handle('"""It does not use Output.binary_encode."""\nreturn Output().add("plain")  # nor binary_encode')
    assert deploy(files).post("a").body == b"plain"


def test_a_rolling_handler_is_known_by_an_imported_name_too(tmp_path):
    files = handle("return Output().add(encode({'data': 'step', 'last': True}))")
    files["model.py"] += "\nimport sys\nsys.path.append('library-packages')\nfrom steps import binary_encode as encode"
    files["library-packages/steps.py"] = "from djl_python import Output\nbinary_encode = Output.binary_encode"
    with restoring(write(tmp_path, files)):
        assert Hosted(tmp_path).post("a").body == b"step"


def test_a_panic_in_a_library_fails_one_call(deploy):
    model = deploy(handle("raise BaseException('as a Rust library raises')"))
    assert [model.post("a").status for _ in range(2)] == [424, 424]
    assert model.log.count("loaded in") == 1


def test_an_async_handler_that_is_cancelled_from_within_has_failed(deploy):
    source = """
        import asyncio, sys
        from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

        async def cancelled():
            (task := asyncio.create_task(asyncio.sleep(600))).cancel()
            await task

        async def chunks():
            yield create_stream_chunk_output({"index": 0}, False)
            await cancelled()

        async def leave():
            sys.exit(1)

        async def handle(inputs):
            if inputs.is_empty():
                return None
            if (wish := inputs.get_as_string()) == "stream":
                return chunks()
            if wish != "nothing":
                await (cancelled() if wish == "cancel" else asyncio.create_task(leave()))
            return create_non_stream_output("done")
    """
    model = deploy(djl(source))
    whole, stream = model.post("cancel"), model.post("stream")
    assert (whole.status, "CancelledError" in whole.json["error"]) == (424, True)
    assert (stream.events[0], "CancelledError" in stream.events[-1]["error"]) == ({"index": 0}, True)
    assert [model.post(wish).status for wish in ("exit", "nothing")] == [424, 200]


class Bomb:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("kind", ["djl", "sagemaker"])
def test_an_object_array_is_never_unpickled(deploy, tmp_path, kind):
    decoding = "from djl_python.encode_decode import decode\nreturn Output().add(decode(inputs, 'application/x-npy'))"
    model = deploy(handle(decoding) if kind == "djl" else {"code/inference.py": "def model_fn(folder): return list"})
    np.save(file := io.BytesIO(), np.array([Bomb(tmp_path / "ran")]), allow_pickle=True)
    reply = model.post(file.getvalue(), {"Content-Type": "application/x-npy"})
    assert 400 <= reply.status < 500
    assert b"never unpickled" in reply.body
    assert not (tmp_path / "ran").exists()


def test_a_dynamic_batch_gives_each_its_own_answer(deploy):
    body = """
        output = Output()
        for index, part in reversed(list(enumerate(inputs.get_batches()))):
            if part.get_as_json() != ["skip"]:
                answer = [part.get_as_json(), inputs.get_batch_size(), part.get_property("content-type")]
                output.add(answer, batch_index=index)
        return output
    """
    model = deploy(handle(body, "batch_size=2", "max_batch_delay=60000"))
    assert [reply.json for reply in model.together([["a"], ["b"]])] == [[[x], 2, "application/json"] for x in "ab"]
    for reply in model.together([["skip"], ["b"]]):
        assert reply.status == 500
        assert "batch of 2 requests and answered 1" in reply.json["error"]
    assert (
        deploy(handle("return Output().add(inputs.is_batch())", "batch_size=2", "max_batch_delay=1")).post().json
        is False
    )


def test_streams(deploy):
    source = """
        def items(kind):
            try:
                yield 1 / (kind != "early")
                while kind == "endless":
                    yield time.sleep(0.01)
                yield 1 / (kind != "late")
            finally:
                open("closed", "a").write(kind)

        def handle(inputs):
            if not inputs.is_empty():
                kind = inputs.get_as_string()
                output = Output().finalize(print, "finalized", kind)
                return output.add_stream_content(items(kind), *[str] * (kind == "raw"))
    """
    model = deploy(djl(source))
    assert model.post("fine").body == b'{"outputs": 1.0}\n{"outputs": 1.0}\n'
    assert model.post("raw").body == b"1.01.0"
    assert model.post("late").body == b'{"outputs": 1.0}\ndivision by zero\n'
    assert model.post("early").status == 424
    endless = model.send("endless")
    endless.first_line()
    endless.hang_up()
    eventually(lambda: "finalized endless" in model.log)
    assert (model.folder / "closed").read_text() == "finerawlateearlyendless"


def test_async_handlers(deploy):
    source = """
        import asyncio
        from djl_python.async_utils import create_non_stream_output
        from djl_python.async_utils import create_stream_chunk_output

        both = asyncio.Barrier(2)

        async def chunks(count):
            try:
                for index in range(count):
                    yield create_stream_chunk_output({"index": index}, index == count - 1)
                    await asyncio.sleep(0.01)
            finally:
                print("closed", count)

        async def handle(inputs):
            if inputs.is_empty():
                return None
            body = inputs.get_as_json()
            if "count" in body:
                return chunks(body["count"])
            if "meet" in body:
                await both.wait()
            await asyncio.sleep(body.get("sleep", 0))
            return create_non_stream_output(body["text"], error=body.get("error"), code=body.get("code"))
    """
    model = deploy(djl(source, "option.async_mode=true", "option.rolling_batch=disable", "option.predict_timeout=60"))
    assert [reply.body for reply in model.together([{"meet": 1, "text": x} for x in "ab"])] == [b"a\n", b"b\n"]
    stream = model.post({"count": 2})
    assert (stream.headers["Content-Type"], stream.events) == ("application/jsonlines", [{"index": 0}, {"index": 1}])
    refused = model.post({"text": "", "error": "no", "code": 400})
    assert (refused.status, refused.json, model.post({}).status) == (400, {"code": 400, "error": "no"}, 424)
    endless = model.send({"count": 10**6})
    endless.first_line()
    endless.hang_up()
    eventually(lambda: "closed 1000000" in model.log)


def test_a_handle_that_drives_its_own_rolling_batch(deploy):
    source = """
        live = []

        def handle(inputs):
            if inputs.is_empty():
                return None
            if inputs.get_property("reset_rollingbatch"):
                live.clear()
            parts = inputs.get_batches()
            assert not any(part.get_as_bytes() for part in parts[: len(live)])
            live.extend(list(part.get_as_string()) for part in parts[len(live) :] if part.contains_key("seed"))
            time.sleep(0.002)
            output = Output()
            for index, rest in enumerate(live):
                assert rest[0] != "!"
                output.add(Output.binary_encode({"data": rest.pop(0), "last": not rest}), key="data", batch_index=index)
                output.add_property(f"batch_{index}_Content-Type", f"text/x-{len(live)}")
            live[:] = filter(None, live)
            return output
    """
    model = deploy(djl(source, "option.rolling_batch=auto"))
    texts = ["a\n" * 300, "b" * 5, "c" * 40]
    abandoned = model.send("z\n" * 200)
    abandoned.first_line()
    abandoned.hang_up()
    replies = model.together(texts)
    assert [reply.body.decode() for reply in replies] == texts
    assert replies[2].headers["Content-Type"] in ("text/x-2", "text/x-3", "text/x-4")
    assert json.loads(model.post("ab!").body.removeprefix(b"ab"))["code"] == 424
    assert model.post("again").body == b"again"


def test_decorated_functions_of_a_tabular_model(deploy):
    source = """
        from djl_python.input_parser import init_handler
        from djl_python.input_parser import prediction_handler

        @init_handler
        def load(model_dir, **kwargs):
            return int(open(model_dir + "/factor").read())

        @prediction_handler
        def predict(X, model, **kwargs):
            return X.sum(axis=1) * model
    """
    model = deploy(djl(source, "option.entryPoint=djl_python.sklearn_handler") | {"factor": "2"})
    assert model.post({"inputs": [[1, 2]]}).json == {"predictions": [6]}
    assert model.post("1,2\n3,4", {"Content-Type": "text/csv", "Accept": "text/csv"}).body == b"6.0\n14.0\n"


def test_each_csv_row_of_a_tabular_model_is_read_or_refused(deploy):
    source = """
        from djl_python.input_parser import init_handler
        from djl_python.input_parser import prediction_handler

        load = init_handler(lambda model_dir: None)
        predict = prediction_handler(lambda X, model: X)
    """
    model, headers = deploy(djl(source)), {"Content-Type": "text/csv"}
    for body in ("1.5;2\r\n3;4\r\n", "1.5\t2\n3\t4", '"1.5", "2"\n \n3,4\n,\n'):
        assert model.post(body, headers).json == {"predictions": [[1.5, 2], [3, 4]]}
    refusals = {
        "1,2\n#N/A,3\n4,5": "Line 2 of the CSV: could not convert string to float: '#N/A'",
        "1,5;2": "Line 1 of the CSV: could not convert string to float: '1,5'",
        "1,2\n3": "Line 2 of the CSV has 1 fields",
        "\n": "The CSV has no rows",
    }
    for body, message in refusals.items():
        reply = model.post(body, headers)
        assert reply.status == 424
        assert reply.json["error"].startswith(message)


def test_a_bad_request_to_a_tabular_model_fails_alone(deploy):
    source = """
        from djl_python.input_parser import init_handler
        from djl_python.input_parser import prediction_handler

        load = init_handler(lambda model_dir: None)
        predict = prediction_handler(lambda X, model: X.sum(axis=1))
    """
    model = deploy(djl(source, "batch_size=3", "max_batch_delay=60000"))
    calls = [model.send({"inputs": [[1, 2]]}, headers) for headers in ({}, {"Accept": "text/csv"})]
    bad, plain, table = model.post("x,2", {"Content-Type": "text/csv"}), *(call.finish() for call in calls)
    assert bad.status == 424
    assert (plain.json, plain.headers["Content-Type"]) == ({"predictions": [3]}, "application/json")
    assert (table.body, table.headers["Content-Type"]) == (b"3\n", "text/csv")


def test_the_example(deploy):
    model = deploy(Path(__file__).parents[2] / "examples/djl_handler")
    assert [reply.json for reply in model.together([{"text": "b a B c a b"}, {"text": "x"}])] == [
        {"b": 3, "a": 2},
        {"x": 1},
    ]
