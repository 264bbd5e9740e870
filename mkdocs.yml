site_name: jax_mta
site_description: Fused optimizers for JAX
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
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
      - index.md
      - building.md
      - tour.md
      - recipes.md
      - migrating.md
      - faq.md
  - Topics:
      - steps.md
      - usage.md
      - fuse.md
      - muon.md
      - matrices.md
      - precision.md
      - loss-scaling.md
      - sharding.md
      - frameworks.md
      - foreach.md
  - Reference:
      - functions.md
      - api.md
      - glossary.md
      - benchmarks.md
      - formats.md
      - changelog.md
  - Internals:
      - architecture.md
      - kernel-args.md
