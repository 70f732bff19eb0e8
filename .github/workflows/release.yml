# A tag such as v0.2.0 makes a draft release with the wheel and the archive.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  # On the oldest glibc that the wheel claims, with no compiler.
  try:
    needs: build
    runs-on: ubuntu-24.04
    container: almalinux:8
    strategy:
      matrix:
        python: [python3.11, python3.12]
    env:
      PYTHON: ${{ matrix.python }}
      MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: |
          dnf install --assumeyes "$PYTHON" gzip tar
          "$PYTHON" -m venv venv
          venv/bin/pip install --no-index ./*.whl
          test "$(venv/bin/nybble --version)" = "nybble ${GITHUB_REF_NAME#v}"
          venv/bin/python -c "import nybble; print(nybble.LLM('$MODEL').generate('Water boils at')[0].outputs[0].text)"
          tar --extract --file ./*.tar.gz --strip-components 1
          bin/nybble run "$MODEL" "What is the capital of France?" --temperature 0 | grep Paris

  release:
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag ./*
        env:
          GH_TOKEN: ${{ github.token }}
