"""Where the model is. A worker enters the model's folder before it imports any script."""

from pathlib import Path

model_dir = str(Path.cwd())
code_dir = str(Path(model_dir, "code"))
base_dir = str(Path(model_dir).parent)
