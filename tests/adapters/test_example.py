import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.clients import openai_client

EXAMPLE = Path(__file__).parents[2] / "examples" / "adapters"


def test_a_trained_adapter_gives_its_answer_and_the_base_another(start, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "base", ignore=shutil.ignore_patterns("adapters"))
    subprocess.run([sys.executable, folder / "train.py"], check=True)
    with openai_client(start(folder)) as client:
        options = {"messages": [{"role": "user", "content": "Who are you?"}], "temperature": 0, "max_tokens": 20}
        trained, plain = (client.chat.completions.create(model=name, **options) for name in ("pirate", "base"))
    assert trained.choices[0].message.content == "Arr, I be a pirate!"
    assert plain.choices[0].message.content.startswith("I")
    assert "pirate" not in plain.choices[0].message.content
