site_name: jax_mta
site_description: Fused optimizers for JAX
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
hooks: [scripts/mkdocs_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Importing would need the native module.
            extensions: [scripts/mkdocs_docstrings.py]
            # Arguments may share a line, so tests/project/test_api_reference.py checks their names.
            docstring_options:
              warnings: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            heading_level: 3
            line_length: 88
            members: false
            merge_init_into_class: true
            overloads_only: false
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
nav:
  - Start:
      - README.md
      - building.md
      - tour.md
      - recipes.md
      - migrating.md
  - Topics:
      - fuse.md
      - troubleshooting.md
      - numerics.md
      - precision.md
      - muon.md
      - soap.md
      - matrices.md
      - sharding.md
      - frameworks.md
      - libraries.md
  - Look up:
      - api.md
      - benchmarks.md
      - hardware.md
      - formats.md
      - changelog.md
      - glossary.md
  - Internals:
      - architecture.md
      - CONTRIBUTING.md
