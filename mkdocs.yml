site_name: scorepipe
site_dir: build/site
theme: {name: readthedocs, highlightjs: false}
hooks: [scripts/manual.py]
markdown_extensions: [tables]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Commands and your own measurements: guide.md
      - Restoring in Python: python.md
      - Restoring an archive: archives.md
      - Finding the damage: repair.md
      - Blur: blur.md
      - A collection, from trial to delivery: collections.md
      - The review page: review.md
      - Training a prior: training.md
      - Data in its own units: units.md
      - CT from few views: ct.md
      - Evaluating a prior: evaluation.md
      - Retraining on a schedule: retraining.md
      - Uncertainty: uncertainty.md
      - Plugins: plugins.md
      - Using GPUs: gpus.md
      - Running on a cluster: operations.md
      - Deploying: deployment.md
  - Reference:
      - Settings: settings.md
      - Python API: api.md
      - Models: models.md
      - builtin:photo: builtin-photo.md
      - What a copy carries: copies.md
      - Operators and noise: operators.md
      - Formats: formats.md
      - Limits: limits.md
      - Glossary: glossary.md
  - Explanations:
      - Solvers: solvers.md
      - Measuring noise: noise.md
      - Finding dust: dust.md
      - Fading: fading.md
      - Mathematics: mathematics.md
      - Results: results.md
      - Architecture: architecture.md
  - Contributing: contributing.md
