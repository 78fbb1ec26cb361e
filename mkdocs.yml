site_name: jaxbf
site_description: Bayes factors and prior-sensitivity curves, with error bars
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: readthedocs
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - eye_movements.md
  - Guides:
      - brms.md
      - hypotheses.md
      - predictive.md
      - mixed.md
      - models.md
      - numpyro.md
      - sensitivity.md
      - choosing.md
      - modes.md
      - diagnostics.md
      - datasets.md
      - sweeps.md
      - files.md
  - Reference:
      - api.md
      - core.md
      - methods.md
      - calibration.md
      - benchmarks.md
      - architecture.md
