website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/vision.ipynb
          - tutorials/kaggle.ipynb
          - tutorials/tabular.ipynb
          - tutorials/text.ipynb
          - tutorials/transformers.ipynb
          - tutorials/language_model.ipynb
      - section: Guide
        contents:
          - guide/how_it_works.md
          - guide/batch_size.ipynb
          - guide/engines.md
          - guide/data.md
          - guide/hugging_face.ipynb
          - guide/speed.md
          - guide/check.ipynb
          - guide/checkpoints.ipynb
          - guide/map.ipynb
          - guide/sharding.md
          - guide/long_texts.md
          - guide/generation.md
          - guide/pod_slices.md
          - guide/migrating.ipynb
          - guide/troubleshooting.md
          - guide/limits.md
          - guide/functions.md
          - guide/benchmarks.md
      - self_test.ipynb
      - api.ipynb
      - architecture.md
      - contributing.md
