#!/usr/bin/env bash
# The first run on a machine with an accelerator: benchmarks/accelerator.sh [PART]...
# Each part is meant to take under ten minutes on an H100. `picture` and `lora` need 40 GB of device memory.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python3}

run() {
  case $1 in
    # Tests that name no device run on the accelerator, against stock diffusers on the CPU.
    tests) NVIDIA_TF32_OVERRIDE=0 "$python" -m pytest -q tests/test_conformance.py tests/optimize/test_compile.py ;;
    doctor) NVIDIA_TF32_OVERRIDE=0 "$python" -m diffloom doctor ;;
    step) NVIDIA_TF32_OVERRIDE=0 "$python" benchmarks/step.py --error --dtype bf16 --also int8 --rounds 20 ;;
    video)
      NVIDIA_TF32_OVERRIDE=0 "$python" -m pytest -q tests/video/test_clips.py -m "not slow" &&
        "$python" benchmarks/step.py wan --size 1024 --dtype bf16 --rounds 10 &&
        "$python" benchmarks/video.py --size 640 --frames 81
      ;;
    weights) "$python" benchmarks/published.py flux-full sdxl ;;
    *) "$python" benchmarks/accelerator.py "$1" ;;
  esac
}

(($#)) || set -- doctor tests weights picture lora fit-drawing fit-training step video
status=0
for part; do
  echo "== $part"
  run "$part" || status=1
done
exit $status
