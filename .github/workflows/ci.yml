name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1"  # JAX changes in weeks without a push too.

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - name: Install nvcc and Python 3.12
        run: |
          python3 -m venv /opt/tools
          /opt/tools/bin/pip install uv 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
          /opt/tools/bin/uv python install 3.12
          dirname "$(/opt/tools/bin/uv python find 3.12)" >/opt/python312
          ln -s "$(cat /opt/python312)/python3.12" /usr/local/bin/python3.12
          echo /opt/tools/lib/python3.11/site-packages/nvidia/cu13/bin >>"$GITHUB_PATH"
      - run: .ci/run

  # The long tests for which the job above has no time.
  long:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      JAX_MTA_CUDA: "off"
      JAX_MTA_HIP: "off"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-all ARGS="-m 'long and not (build or optax or distributed or docs or libraries)'"

  # We rest on two private interfaces of JAX, so this gives notice before a release changes them.
  nightly:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    continue-on-error: true
    env:
      JAX_MTA_CUDA: "off"
      JAX_MTA_HIP: "off"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install '.[test]'
      # The source that JAX's nightly is built from. It runs on the last release of jaxlib.
      - uses: actions/checkout@v4
        with:
          repository: jax-ml/jax
          path: build/jax
      - run: pip install --no-deps ./build/jax
      - run: python -m jax_mta
      - run: >-
          python -m pytest -q -n auto --dist worksteal
          tests/explain tests/fuse/test_{fallbacks,finished_trace,layer_norms}.py tests/launch/test_auto_meshes.py

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  docs:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: make docs
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site
