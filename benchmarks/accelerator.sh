#!/usr/bin/env bash
# The first run on a machine with an accelerator: the conformance suite, the doctor and the step benchmark.
# Tests that name no device run on the accelerator, against stock diffusers on the CPU.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=src NVIDIA_TF32_OVERRIDE=0
python=${PYTHON:-python3}

"$python" -m pytest -q tests/test_conformance.py tests/optimize/test_compile.py
tests=$?
"$python" -m diffloom doctor
doctor=$?
"$python" benchmarks/step.py --error --dtype bf16 --also int8 --rounds 20 && exit $((tests || doctor))
