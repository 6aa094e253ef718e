# ./run docs builds this. Pages keep their paths in the repository, so the same links work in both places.
site_name: tensorway
site_dir: build/site
strict: true
# So that the site also works from the file system.
use_directory_urls: false
hooks: [tools/docs/repository_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, python/tensorway]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [docs/site.css]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: README.md
  - Guides:
      - docs/install.md
      - docs/guides/calls.md
      - docs/guides/weights.md
      - docs/guides/migration.md
      - docs/guides/training.md
      - docs/guides/arrays.md
      - docs/guides/mesh.md
      - docs/guides/two-hosts.md
  - Reference:
      - Calls:
          - docs/python.md
          - docs/references.md
          - docs/actors.md
          - docs/training.md
          - docs/migration.md
      - Other APIs:
          - docs/weights.md
          - docs/transfers.md
          - docs/mesh.md
          - docs/cpp.md
          - docs/integrations.md
      - Running a job:
          - docs/configuration.md
          - docs/cli.md
          - docs/security.md
          - docs/backends.md
          - docs/performance.md
      - Finding a problem:
          - docs/troubleshooting.md
          - docs/status.md
          - docs/failures.md
          - docs/metrics.md
          - docs/profiling.md
          - docs/conformance.md
  - Python API:
      - docs/api/tensorway.md
      - docs/api/rpc.md
      - docs/api/weights.md
      - docs/api/autograd.md
      - docs/api/optim.md
      - docs/api/mesh.md
      - docs/api/torch_backend.md
      - docs/api/integrations.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/protocols.md
      - docs/plugins.md
      - docs/gpu-testing.md
  - Changes: CHANGELOG.md
