site_name: ust-dist
site_description: Sparse products and solves on HPC clusters, with a generated kernel for each shard
site_dir: build/site
strict: true
# So that the pages can be opened as files, without a server.
use_directory_urls: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The default fonts would be fetched from another host.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

extra_css:
  - wide.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^on_all_ranks$"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - concepts.md
      - coming-from.md
  - Guides:
      - guides/slurm.md
      - guides/dask.md
      - guides/mpi.md
  - Tensors and arrays:
      - python.md
      - arrays.md
      - tensor-operations.md
      - dask.md
      - graphs.md
  - Solving:
      - choosing-a-solver.md
      - solvers.md
      - preconditioners.md
      - eigenvalues.md
      - spectral-elements.md
  - Running:
      - command-line.md
      - jobs.md
      - checkpoints.md
      - gpus.md
      - troubleshooting.md
  - Data:
      - stores.md
      - files.md
      - formats.md
  - Reference:
      - API:
          - Overview and errors: reference/api.md
          - reference/tensors.md
          - reference/arrays.md
          - reference/local-tensors.md
          - reference/solvers.md
          - reference/graphs.md
          - reference/sem.md
      - reference/on-disk.md
      - performance.md
  - The project:
      - contributing.md
      - architecture.md
