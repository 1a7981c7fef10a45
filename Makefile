PYTHON ?= python3
BIN := .venv/bin
EXAMPLES := cifar_resnet imagenet_elastic lightning_resnet dino_linear caffe2_port
EXTRAS := imagenet-elastic,lightning-resnet,dino-linear,caffe2-port,dev
REQUIREMENTS := pyproject.toml
# One test per core, and one thread per test: the models in the tests are tiny.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
# CI has no GPU, and there a skipped test fails.
NO_GPU := $(if $(CI),and not gpu)

.PHONY: help demo lab test test-slow test-legacy lint sync bench gpu-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: .venv/base.done ## Train on handwritten digits, with no download, and draw the curves
	$(BIN)/vision-recipes sample-data digits
	rm -rf runs/demo
	$(BIN)/python cifar_resnet/train.py --data-dir digits --recipe quick --epochs 5 \
		--batch-size 32 --output runs/demo
	$(BIN)/vision-recipes plot runs/demo

lab: .venv/lab.done ## Set up the lessons, and open their notebook
	$(BIN)/vision-recipes sample-data digits
	$(BIN)/jupyter notebook $(if $(filter 0,$(shell id -u)),--allow-root) lab/images_to_model.ipynb

test: .venv/dev.done ## Run the tests
	$(PYTEST) -m "not slow and not legacy $(NO_GPU)"

test-slow: .venv/dev.done ## Run the launcher and fault-injection tests
	$(PYTEST) -m "slow and not legacy $(NO_GPU)"

test-legacy: .venv/dev.done .venv-legacy/done .venv-sdk/done ## Test Horovod and the IPU scripts (needs micromamba)
	$(PYTEST) -m legacy

lint: .venv/dev.done ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy common vision_recipes benchmarks lab/exercises.py lab/solutions.py
	for example in $(EXAMPLES); do MYPYPATH=$$example $(BIN)/mypy $$example/*.py || exit 1; done

sync: ## Copy the files that several examples have from imagenet_elastic
	for example in lightning_resnet dino_linear; do \
		cp $(addprefix imagenet_elastic/,images.py predict.py export.py) $$example/; done
	cp imagenet_elastic/cuda_graph.py cifar_resnet/

bench: .venv/dev.done ## Time the examples against plain PyTorch; BENCH="--help" lists the options
	$(BIN)/python -m benchmarks.bench $(BENCH)

gpu-check: .venv/dev.done ## On a GPU: run its tests, and print each example's images a second
	$(BIN)/python -m benchmarks.gpu_check $(GPU_CHECK)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Set PYTHON to 3.10 or later.")'
	$(PYTHON) -m venv .venv

.venv/base.done: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/lab.done: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[lab]"
	touch $@ .venv/base.done

.venv/dev.done: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	touch $@ .venv/base.done

# Real Horovod, which conda-forge has built for torch 2.1.
.venv-legacy/done:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.9 pip \
		horovod=0.28.1 'pytorch=2.1.*=cpu_generic*' 'torchvision=0.16.1=cpu*' 'numpy<2'
	$(@D)/bin/python -m pip install pytorch-lightning==1.9.5 torchmetrics==0.11.4 timm==1.0.15 \
		'numpy<2' 'setuptools<81'
	touch $@

# The versions that the IPU's SDK fixes. torch 2.1 has calls that they lack.
.venv-sdk/done: $(wildcard */requirements-ipu.txt)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.8 pip
	$(@D)/bin/python -m pip install $(addprefix --requirement ,$^)
	touch $@
