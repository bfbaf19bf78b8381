site_name: lightning-models
docs_dir: .pages_cache # `make docs` fills it.
use_directory_urls: false # So the site opens from a folder, with no server.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.sections]

extra_css: [docs/theme/wide.css]

markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/theme/defaults.py]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

not_in_nav: |
  /examples/host_project/
  /lightning_models/

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Models:
      - docs/pretrained.md
      - Translation:
          - docs/transformer.md
          - docs/translating.md
          - docs/published-translators.md
          - docs/fairseq.md
          - docs/adaptation.md
      - Speech:
          - docs/waveglow.md
          - docs/postnet.md
          - docs/audio.md
          - docs/rawnet2.md
      - Images:
          - docs/biggan.md
  - Guides:
      - Training:
          - docs/data.md
          - docs/runs.md
          - docs/command-line.md
          - docs/devices.md
          - docs/npu.md
          - docs/export.md
      - In your own code:
          - docs/python.md
          - docs/changing.md
          - docs/inside.md
          - docs/lightning.md
          - docs/exact-resume.md
          - docs/adding-a-model.md
          - examples/README.md
  - Reference:
      - API:
          - docs/reference/index.md
          - docs/reference/transformer.md
          - docs/reference/waveglow.md
          - docs/reference/postnet.md
          - docs/reference/rawnet2.md
          - docs/reference/biggan.md
          - docs/reference/training.md
          - docs/reference/metrics.md
      - Commands and files:
          - docs/reference/commands.md
          - docs/reference/run-folder.md
          - docs/reference/tables.md
          - docs/reference/text-formats.md
          - docs/reference/media-formats.md
          - docs/reference/originals.md
  - Project:
      - docs/performance.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/credits.md
