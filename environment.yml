# micromamba create -f environment.yml, from this folder. The README says how to get a CUDA build.
name: stablib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu>=2.9
  - torchvision
  - jupyterlab
  - pip
  - pip:
      - foolbox>=3.3.4,<4
      - treelite>=4.8
      - --editable .[dev]  # with XGBoost and LightGBM, for the tests; add benchmark for Veritas
