- id: replaysvc-check
  name: replaysvc check
  description: Validate replay.yaml.
  entry: replaysvc check
  language: python
  files: (^|/)replay\.ya?ml$
