project:
  output-dir: _docs

website:
  title: "fastai_xla"
  site-url: "/"
  description: "Train a fastai Learner on every core of a TPU, from a notebook cell"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
