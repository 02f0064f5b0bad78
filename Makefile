PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
SERVER := $(VENV)/.server
INSTALLED := $(VENV)/.installed
OPENVINO := .venv-openvino
VLLM := .venv-vllm

.PHONY: serve install openvino test test-main test-openvino test-vllm lint bench

serve: $(SERVER)
	$(BIN)/rollserve serve $(MODEL) $(ARGS)

install: $(INSTALLED)

openvino: $(OPENVINO)/.installed

# With ARGS, only what they select in the first environment.
test: install openvino
	$(if $(ARGS),$(BIN)/pytest $(ARGS),$(MAKE) --jobs=2 --output-sync test-main test-openvino)

# The third process computes while the others wait for servers.
test-main: install openvino
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup --no-loadscope-reorder --durations=30

# What needs OpenVINO, and the worker under transformers 4.57. Plug-ins of the first environment may not load here.
test-openvino: openvino
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENVINO_TELEMETRY_OPTOUT=1 $(OPENVINO)/bin/python -m pytest -p pytest_timeout \
		tests/worker tests/handlers/test_huggingface.py tests/backends/test_openvino.py \
		tests/backends/test_conformance.py -k 'not download and not trtllm and not nxdi and not vllm'

# The real vLLM, on the CPU. It is no part of `make test`, since it installs 9 GB and takes several minutes.
test-vllm: $(VLLM)/.installed
	$(VLLM)/bin/pytest tests/backends -k vllm $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install openvino
	$(BIN)/python -m benchmarks.compare --model $(MODEL) --openvino $(OPENVINO)/bin/python \
		$(if $(LLAMA_SERVER),--llama-server '$(LLAMA_SERVER)') $(ARGS)

# A first token need not wait for the tests' packages.
$(INSTALLED): EXTRAS := [dev]
$(SERVER) $(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard rollserve/engine/runners/native/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $(SERVER) $@

# A second environment, with OpenVINO and the transformers that vendors pin. It sees the first, and holds what differs.
# The exporter asks for torchvision, which text models do not use, and which fails to import beside some builds of torch.
# It also imports datasets if that is there, and the first environment's is too new for this one's Hub client.
$(OPENVINO)/.installed: $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(OPENVINO)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(OPENVINO)/lib/python*/site-packages)/first.pth"
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["openvino"], sep="\n")' \
		> $(OPENVINO)/requirements.txt
	$(OPENVINO)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --requirement $(OPENVINO)/requirements.txt \
		$$(grep '^torch==' constraints.txt) 'transformers==4.57.*' 'datasets==4.*'
	$(OPENVINO)/bin/python -m pip uninstall --quiet --yes torchvision
	touch $@

# The plug-in in tests/backends/vllm_plugin/ depends on vLLM's internals, so its version is fixed.
$(VLLM)/.installed: pyproject.toml
	test -x $(VLLM)/bin/python || $(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet uv
	$(VLLM)/bin/uv pip install --quiet --python $(VLLM) --requirement pyproject.toml --extra vllm 'vllm==0.36.*' \
		vllm-bnb-plugin hypothesis peft pytest pytest-timeout
	touch $@
