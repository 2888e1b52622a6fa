# A tag such as v0.1.0 releases that version. On PyPI, voltur and each voltur-sm* project must name
# this workflow and the environment "pypi" as a trusted publisher.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    uses: ./.github/workflows/ci.yml

  attach:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - name: Check that every file has the tag's version
        run: |
          for file in dist/*; do
            [[ $file =~ -"${GITHUB_REF_NAME#v}"(-|\.tar) ]] || { echo "::error::$file"; exit 1; }
          done
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  publish:
    needs: attach
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
