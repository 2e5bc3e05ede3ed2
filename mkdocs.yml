site_name: voltrl
use_directory_urls: false
theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [site.css]
hooks: [scripts/site_reference.py, scripts/site_links.py]
plugins:
  - search:
      separator: '[\s\-=,/()]+|\.(?!\d)'  # so that `prioritized` finds `data.prioritized=true`
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/site_docstrings.py]
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_", "^__init__$", "!^(on_|setup$|teardown$)"]
            heading_level: 4
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}
validation:
  anchors: warn
  omitted_files: warn
not_in_nav: /files/
nav:
  - Overview: index.md
  - installing.md
  - tutorial.md
  - How to:
      - how-to/own-environment.md
      - how-to/robots.md
      - how-to/own-dataset.md
      - how-to/own-encoder.md
      - how-to/own-algorithm.md
      - comparing.md
      - tuning.md
      - resuming.md
      - how-to/cluster.md
      - how-to/not-learning.md
      - export.md
      - how-to/from-other-libraries.md
  - Algorithms:
      - algorithms/qtransformer.md
      - algorithms/tdmpc2.md
      - algorithms/dreamer.md
      - algorithms/dcpg.md
      - algorithms/gac.md
      - algorithms/sac.md
      - algorithms/baselines.md
  - Measurements: [results.md, recipes.md, performance.md]
  - Reference:
      - usage.md
      - Changelog: changelog.md
      - settings.md
      - api.md
      - environments.md
      - simulators.md
      - atari.md
      - ogbench.md
      - datasets.md
      - observations.md
      - replay.md
      - lightning.md
      - scaling.md
      - compiling.md
      - checkpoints.md
      - limits.md
      - architecture.md
