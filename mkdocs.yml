site_name: sysid-nn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            filters: ["!^_"]
            extensions: [docs/fence_examples.py]
nav:
  - Tutorial: index.md
  - choosing.md
  - identify.md
  - files.md
  - analysis.md
  - linear.md
  - nonlinear.md
  - nets.md
  - gaussian-processes.md
  - disturbances.md
  - conventions.md
  - matlab.md
  - model-file.md
  - benchmarks.md
  - api.md
  - development.md
