"""serving.properties as people save it."""

from pathlib import Path

import pytest

from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.model import resolve_model
from rollserve.config.properties import read_properties
from rollserve.config.server import resolve_server
from rollserve.errors import StartupError

PLAIN = (
    "# Café\noption.model_id=org/name\noption.trust_remote_code=true\nminWorkers=2\noption.chat_template=é {{ x }}\n"
)
SAVED = {
    "UTF-8": PLAIN.encode(),
    "Latin-1": PLAIN.encode("latin-1"),
    "UTF-8 with a mark": PLAIN.encode("utf-8-sig"),
    "a mark before a key": PLAIN.removeprefix("# Café\n").encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "big-endian UTF-16": b"\xfe\xff" + PLAIN.encode("utf-16-be"),
    "escapes": PLAIN.replace("é", r"\u00e9").encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "no final newline": PLAIN.rstrip().encode(),
    "blanks": PLAIN.replace("\n", " \t\n\n  ").replace("=", " = ").encode(),
    "no-break spaces": PLAIN.replace("=", "\u00a0=\u00a0").replace("\n", "\u00a0\n\u00a0").encode(),
    "colons": PLAIN.replace("=", ": ").encode(),
    "quotes": PLAIN.replace("org/name", '"org/name"').replace("2", "'2'").replace("true", "\u201ctrue\u201d").encode(),
    "True": PLAIN.replace("true", "True").encode(),
    "key case": PLAIN.replace("option.model_id", "Option.Model_ID").replace("minWorkers", "min_workers").encode(),
    "a continued line": PLAIN.replace("org/", "org/\\\r\n    ").encode(),
    "a duplicate": f"minWorkers=5\n{PLAIN}".encode(),
}


def settings_of(folder, content=None):
    if content is not None:
        (folder / "serving.properties").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_deployment(Flags(model=str(folder)), {}).models[0].settings


@pytest.mark.parametrize("form", SAVED)
def test_reads_as_meant(tmp_path, form):
    settings = settings_of(tmp_path, SAVED[form])
    actual = settings.model_id, settings.trust_remote_code, settings.min_workers, settings.chat_template
    assert actual == ("org/name", True, 2, "é {{ x }}")
    assert not settings.extra


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# a\nengine=\\\n Python\nbatch_size=2,", "4: batch_size=2,: expected an integer from 1"),
        ("option.dtype=half", "1: option.dtype=half: expected one of auto, fp32, fp16, bf16"),
        ("option.tgi_compat=ture", "1: option.tgi_compat=ture: expected true or false"),
        ("option.gpu_memory_utilization=90", "1: option.gpu_memory_utilization=90: expected a number above 0, up to 1"),
        ("option.predict_timeout=nan", "1: option.predict_timeout=nan: expected a number above 0"),
        ("job_queue_size=1_000", "1: job_queue_size=1_000: expected an integer"),
        (
            "engine=MXNet",
            "1: engine=MXNet: expected one of Python, OnnxRuntime, Rust, PyTorch, MPI, DeepSpeed; "
            "export any other engine's model",
        ),
        (
            "option.model_id=org/name # mine",
            "1: option.model_id=org/name # mine: a comment must have a line of its own",
        ),
        ("\noption.model_id=C:\\users\\me", r"2: \u must be followed by four hexadecimal digits"),
        ("minWorkers=3\nmaxWorkers=2", "2: maxWorkers=2: expected at least minWorkers"),
        ("option.enable_lora=maybe", "1: option.enable_lora=maybe: expected true or false"),
        ("minWorkers=1\\n\\u001b[2J", r"1: minWorkers=1\n\x1b[2J: expected"),
        (PLAIN.encode("utf-16-le"), "1: this is not text, or is UTF-16 without a byte-order mark"),
    ],
)
def test_refusals_name_file_line_key_and_what_is_accepted(tmp_path, content, message):
    with pytest.raises(StartupError) as refusal:
        settings_of(tmp_path, content)
    assert str(refusal.value).startswith(f"{tmp_path}/serving.properties:{message}")


def test_an_unknown_key_is_kept_and_warned_of_with_the_nearest_known_one(tmp_path):
    settings = settings_of(
        tmp_path, "option.max_roling_batch_size=4\nmodel_id=x\noption.MyKey=1\noption.enable_lora=false"
    )
    assert {entry.key for entry in settings.extra} >= {"option.MyKey", "option.max_roling_batch_size"}
    assert [note.partition("is ignored")[2] for note in settings.unused_notes] == [
        "",
        "; did you mean option.model_id?",
        "; did you mean option.max_rolling_batch_size?",
    ]


def test_a_misnamed_file_is_pointed_out(tmp_path):
    (tmp_path / "serving.properties.txt").write_text("minWorkers=2")
    assert settings_of(tmp_path).notes == (
        f"{tmp_path}/serving.properties.txt is not read; rename it to serving.properties",
    )


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("option.hf_token=hf_abc", "option.hf_token=<hidden>"),
        ("option.db_pass=1234", "option.db_pass=<hidden>"),
        ("option.use_db=true", "option.use_db=true"),
        ("option.device_map=auto", "option.device_map=auto"),
        ("api_key=abc", "api_key=<hidden>"),
        ("option.aws_secret_access_key=abc", "option.aws_secret_access_key=<hidden>"),
        ("option.env=HF_TOKEN=abc", "option.env=<hidden>"),
        ("load_models=https://me:abc@host/m?Signature=abc", "load_models=https://<hidden>@host/m?<hidden>"),
        ("option.max_rolling_batch_prefill_tokens=5", "option.max_rolling_batch_prefill_tokens=5"),
    ],
)
def test_secrets_are_hidden(tmp_path, line, shown):
    (tmp_path / "file").write_text(line)
    resolve = resolve_server if line.startswith(("api_key", "load_models")) else resolve_model
    settings = resolve(read_properties(tmp_path / "file"))
    assert [entry.shown for entry in (*settings.given.values(), *settings.extra)] == [shown]


def test_the_example_loads_with_and_without_its_commented_lines(tmp_path):
    example = (Path(__file__).parents[2] / "serving.properties.example").read_text()
    settings = settings_of(tmp_path, example)
    assert (settings.model_id, settings.max_model_len) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 4096)
    settings = settings_of(tmp_path, example.replace("\n#option", "\noption"))
    assert (settings.quantize, settings.kv_cache_mb, settings.extra) == ("int8", 2048, ())
